#include "tools/ckpt/command_line.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/options.h"
#include "tools/ckpt/series_options.h"
#include "transport/tcp/protocol.h"

namespace ckpt {
namespace {

using cli::add;

constexpr const char* kTopProcess = "The job's top process";
constexpr const char* kReplace = "Replace a snapshot that is there, atomically";

class Commands {
 public:
  Commands(CLI::App& app, Invocation& invocation) : app_(app), invocation_(invocation) {}

  /// Declares the command for a Verb. `declare` adds its own options.
  template <typename Verb>
  void add_command(const char* help, const char* example,
                   const std::function<void(CLI::App&, Verb&)>& declare) {
    const auto verb = std::make_shared<Verb>();
    CLI::App& parser = *app_.add_subcommand(Verb::kName, help);
    parser.footer(fmt::format("Example:\n  {}", example));
    declare(parser, *verb);
    cli::add_common_options(parser, invocation_);
    parser.callback([&request = invocation_.request, verb] { request.verb = *verb; });
  }

  void add_save(const std::optional<service::SaveJob>& given);
  void add_other_job_commands();
  void add_snapshot_commands();

  /// Makes a save with --every the round of a series, and a suspend with --keep-context a park.
  void finish();

 private:
  CLI::App& app_;
  Invocation& invocation_;
  SeriesOptions series_;
  bool keeps_context_ = false;
};

void add_restore_options(CLI::App& app, RestoreOptions& options) {
  add(app, "--clone", options.clone,
      "Run beside the original, with its own PIDs, network and /dev/shm");
  add(app, "--netns", options.network, "Join this network namespace");
  add(app, "--gpu", options.gpus, "The GPUs to use, by number or UUID; one for each that it had");
  add(app, "--pidfile", options.pid_file, "Write the job's PID here once it runs");
  add(app, "--stdout", options.redirections.standard_output,
      "Append the job's standard output here");
  add(app, "--stderr", options.redirections.standard_error, "Append the job's standard error here");
  add(app, "--set", options.identity.values, "A value for the job to read; repeatable");
  add(app, "--signal", options.identity.signal, "Tell the job's top process with this signal");
}

void add_selection(CLI::App& app, service::List& verb) {
  add(app, "LOCATION", verb.from, "A directory, a series, a server or a bucket")->required();
  add(app, "--label", verb.labels, "Only snapshots with this label; repeatable");
}

void add_snapshot(CLI::App& app, auto& verb) {
  add(app, "SNAPSHOT", verb.from, "The snapshot")->required();
}

void Commands::add_save(const std::optional<service::SaveJob>& given) {
  add_command<service::SaveJob>(
      "Snapshot a process and its descendants", "ckpt save --pid 4242 --to /nvme/snap --stop",
      [&](CLI::App& app, service::SaveJob& verb) {
        if (given) {
          verb = *given;
        } else {
          add(app, "--pid", verb.pid, kTopProcess)->required();
          add(app, "--to", verb.to,
              "A new or empty directory, tcp://HOST:PORT/NAME, s3://BUCKET/NAME, or -")
              ->required();
        }
        add(app, "--parent", verb.parent,
            "An earlier snapshot, whose chunks need not be written again");
        add(app, "--stop", verb.stop, "End the job once the snapshot is durable");
        add(app, "--no-trial", verb.skips_trial, "With --stop, skip the trial restore");
        add(app, "--keep-connections", verb.capture.keep_connections,
            "With --stop, hold its TCP connections this long for a restore on this host");
        add(app, "--force", verb.replace, kReplace);
        add(app, "--files", verb.capture.files, "Also take this file or directory; repeatable");
        add(app, "--label", verb.labels, "A label for list and prune; repeatable");
        series_.declare(app, "Make a series, with a snapshot now and after each such interval");
      });
}

void Commands::add_other_job_commands() {
  add_command<service::RestoreJob>(
      "Start a saved job again, and print its PID", "ckpt restore --from /nvme/snap",
      [this](CLI::App& app, service::RestoreJob& verb) {
        service::Settings& settings = invocation_.request.settings;
        add(app, "--from", verb.from, "The snapshot, or a series")->required();
        add(app, "--cache", settings.cache,
            "Keep what comes from a bucket or a peer here, for the next restore");
        add(app, "--cache-size", settings.cache_bytes,
            "The most that the cache may take (default: half of its file system)",
            cli::size_syntax());
        add(app, "--restore-files", verb.replaces_files,
            "Put back the saved files that differ, and move aside what is there");
        add(app, "--wait", verb.redirections.share_input,
            "Stay in the foreground, forward signals, and exit with the job's status");
        add(app, "--timeout", verb.timeout,
            "Give up after this long without progress (default: 60s; 0 is no limit)");
        add_restore_options(app, verb);
      });
  add_command<service::SuspendJob>(
      "Free a job's GPU; the process lives on", "ckpt suspend --pid 4242 --keep-buffer",
      [this](CLI::App& app, service::SuspendJob& verb) {
        add(app, "--pid", verb.pid, kTopProcess)->required();
        add(app, "--to", verb.directory,
            "Keep the GPU's state in this directory, not in the job's RAM");
        add(app, "--keep-buffer", verb.keep_buffer, "Keep the RAM for the next cycle");
        add(app, "--keep-context", keeps_context_,
            "Park a tracked job: free its tracked memory, and leave its context on the GPU")
            ->excludes("--to");
      });
  add_command<service::ResumeJob>(
      "Give a suspended job its GPU back", "ckpt resume --pid 4242 --wait-gpu 30s",
      [](CLI::App& app, service::ResumeJob& verb) {
        add(app, "--pid", verb.pid, kTopProcess)->required();
        add(app, "--from", verb.from, "Where the directory of `suspend --to` is, if it has moved");
        add(app, "--gpu", verb.gpus,
            "Other GPUs to use, by number or UUID; one for each that it had");
      });
  add_command<service::Status>(
      "Show the state of a job's processes, or of all GPU jobs on this host",
      "ckpt status --pid 4242",
      [](CLI::App& app, service::Status& verb) { add(app, "--pid", verb.pid, kTopProcess); });
  add_command<service::Arbitrate>(
      "Share the GPUs among all users' jobs under `ckpt run --share`, until SIGINT or SIGTERM",
      "ckpt arbiter --metrics-file /var/lib/node_exporter/ckpt.prom",
      [](CLI::App& app, service::Arbitrate& verb) {
        add(app, "--socket", verb.socket,
            "Where to listen (default: $CKPT_ARBITER, or /run/ckpt-arbiter/socket)");
      });
  add_command<service::RecoverJob>(
      "Bring a job back after an interrupted command; safe to repeat", "ckpt recover --pid 4242",
      [](CLI::App& app, service::RecoverJob& verb) {
        add(app, "--pid", verb.pid, "Any process of the job")->required();
        add(app, "--from", verb.from, "A good copy of the snapshot that has the GPU's state");
        add(app, "--force", verb.force,
            "Run the job despite doubt about its migration, or about room on its GPUs");
      });
  add_command<service::Check>(
      "List all that is in the way of a save, a migration or a restore; changes nothing",
      "ckpt check --pid 4242 --to /nvme/snap", [](CLI::App& app, service::Check& verb) {
        add(app, "--pid", verb.pid, "A job to be saved");
        add(app, "--to", verb.to, "Where it is to be saved; or tcp://HOST:PORT, to migrate to");
        add(app, "--from", verb.from, "A snapshot to be restored");
        add(app, "--files", verb.capture.files, "As for save");
        add(app, "--keep-connections", verb.capture.keep_connections, "As for save");
        add(app, "--force", verb.replace, "As for save");
        add(app, "--no-trial", verb.skips_trial,
            "The job is to run on, or to be ended without a trial restore");
        add(app, "--restore-files", verb.restore.replaces_files, "As for restore");
        add_restore_options(app, verb.restore);
      });
  add_command<service::MigrateJob>(
      "Move a running job to a node that runs `ckpt serve --allow-restore`",
      "ckpt migrate --pid 4242 --to tcp://node2:7070 --key-file /etc/ckpt/key",
      [](CLI::App& app, service::MigrateJob& verb) {
        add(app, "--pid", verb.pid, kTopProcess)->required();
        add(app, "--to", verb.to, "tcp://HOST:PORT")->required();
        add(app, "--precopy", verb.precopy,
            "Send the job's memory while it runs, and pause for what has changed");
        add_restore_options(app, verb.restore);
      });
}

void Commands::add_snapshot_commands() {
  add_command<service::Inspect>("Show what a snapshot holds", "ckpt inspect /nvme/snap --json",
                                add_snapshot<service::Inspect>);
  add_command<service::Verify>("Check every byte of a snapshot", "ckpt verify /nvme/snap",
                               add_snapshot<service::Verify>);
  add_command<service::Copy>(
      "Copy a snapshot between directories, nodes, buckets and pipes",
      "ckpt copy /nvme/snap tcp://node2:7070/snap --key-file /etc/ckpt/key",
      [](CLI::App& app, service::Copy& verb) {
        add(app, "SOURCE", verb.from, "The snapshot")->required();
        add(app, "DESTINATION", verb.to, "Where its copy is to be")->required();
        add(app, "--force", verb.replace, kReplace);
      });
  add_command<service::Serve>(
      "Store and serve snapshots for other nodes, until SIGINT or SIGTERM",
      "ckpt serve --listen :7070 --dir /nvme/snapshots --key-file /etc/ckpt/key",
      [](CLI::App& app, service::Serve& verb) {
        add(app, "--listen", verb.listen, "With no address, all of them; with port 0, any")
            ->required();
        add(app, "--dir", verb.directory, "Where the snapshots are")->required();
        add(app, "--allow-restore", verb.allows_restore,
            "Accept migrations, which run as their own users");
        add(app, "--read-key-file", verb.read_key_file,
            "A second key, which can only list and read");
        add(app, "--metrics", verb.metrics_address, "Serve metrics for Prometheus here, over HTTP");
      });
  add_command<service::Keygen>("Write a new key for --key-file or --encrypt-key",
                               "ckpt keygen /etc/ckpt/key",
                               [](CLI::App& app, service::Keygen& verb) {
                                 add(app, "FILE", verb.file, "A new file")->required();
                               });
  add_command<service::List>("List snapshots, oldest first",
                             "ckpt list /nvme/snapshots --label model=llama", add_selection);
  add_command<service::Delete>(
      "Remove a snapshot or a series", "ckpt delete /nvme/snap",
      [](CLI::App& app, service::Delete& verb) {
        add(app, "SNAPSHOT", verb.from, "The snapshot, or the series")->required();
        add(app, "--recursive", verb.is_recursive,
            "Remove every series in that folder, bucket or server");
      });
  add_command<service::Prune>(
      "Remove old snapshots, and what dead commands have left",
      "ckpt prune /nvme/snapshots --keep 3 --keep-within 7d",
      [](CLI::App& app, service::Prune& verb) {
        add_selection(app, verb);
        add(app, "--keep", verb.retention.newest, "Keep this many of the newest");
        add(app, "--keep-within", verb.retention.within, "Keep all that are younger than this");
        add(app, "--dry-run", verb.retention.is_dry_run, "Only say what would be removed");
      });
}

void Commands::finish() {
  if (keeps_context_) {
    service::Verb& verb = invocation_.request.verb;
    verb = service::ParkJob{.pid = std::get<service::SuspendJob>(verb).pid};
  }
  if (series_.every) {
    auto& save = std::get<service::SaveJob>(invocation_.request.verb);
    invocation_.series = series_.plan();
    invocation_.series->is_fresh = save.replace;
    invocation_.series->expects_notice = save.stop;
  } else if (series_.keep || series_.lease) {
    throw Error(Outcome::kUsage,
                series_.keep ? "--keep is for a series" : "--lease is for a series",
                series_.keep ? "Add --every, or run `ckpt prune`." : "Add --every.");
  }
}

}  // namespace

void Invocation::set_log_level() const {
  if (is_verbose) log::set_level(log::Level::kVerbose);
  if (output.quiet) log::set_level(log::Level::kQuiet);
}

std::optional<Invocation> parse_command_line(std::span<char*> words,
                                             const std::optional<service::SaveJob>& save) {
  CLI::App app("Snapshots a running CUDA job, and brings it back.", "ckpt");
  app.set_version_flag("--version", fmt::format("ckpt {} (format {}, protocol {})", CKPT_VERSION,
                                                kFormatVersion, kProtocolVersion));
  app.require_subcommand(1);
  Invocation invocation;
  Commands commands(app, invocation);
  commands.add_save(save);
  if (!save) {
    commands.add_other_job_commands();
    commands.add_snapshot_commands();
    app.add_subcommand("run", "Run a command so that it can be saved; with --to, keep it alive");
  }

  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::ParseError& error) {
    // CLI11 answers --help after any word.
    if (error.get_exit_code() == 0 && (words[1][0] == '-' || !app.get_subcommands().empty())) {
      app.exit(error);
      return std::nullopt;
    }
    if (app.get_subcommands().empty() || app.get_subcommands()[0]->get_name() != words[1]) {
      throw Error(
          Outcome::kUsage,
          words.size() > 1 ? fmt::format("\"{}\" is not a command", words[1]) : "no command given",
          "The command comes first, and options after it. See `ckpt --help`.");
    }
    throw Error(Outcome::kUsage, error.what(),
                fmt::format("See `ckpt {} --help`.", app.get_subcommands()[0]->get_name()));
  }
  commands.finish();
  invocation.output.to_standard_error = invocation.request.writes_to_pipe();
  invocation.request.settings.shows_progress = !invocation.output.quiet;
  // Not by CLI11, which would let a variable override the option through another command's.
  invocation.request.apply_environment();
  return invocation;
}

}  // namespace ckpt
