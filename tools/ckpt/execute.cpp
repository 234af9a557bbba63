#include "tools/ckpt/execute.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/base/log.h"
#include "core/encryption/encrypted_places.h"
#include "core/job/capture/spool.h"
#include "core/os/host.h"
#include "core/os/output_file.h"
#include "io/directory_repository.h"
#include "io/local_storage.h"
#include "io/pipe.h"
#include "tools/ckpt/interrupts.h"
#include "tools/ckpt/metrics_file.h"
#include "tools/ckpt/progress_bar.h"
#include "transport/s3/bucket_repository.h"
#include "transport/tcp/remote_peer.h"

namespace ckpt {
namespace {

// More would only add buffers: by then memory bandwidth is the limit.
constexpr unsigned kUsualThreadsMax = 32;

// A big snapshot has thousands of packs, all open at once.
void raise_open_file_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// A full disk under the metrics, or a lock on them, must not cost a snapshot.
void check_metrics_file(const Path& file) {
  try {
    update_metrics_file(file, [](Metrics& /*metrics*/) {});
  } catch (const Error& error) {
    if (error.id() != ErrorId::kNoSpace && error.id() != ErrorId::kIoError &&
        error.id() != ErrorId::kInUse)
      throw;
  }
}

bool can_redraw_lines() {
  const char* terminal = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 &&
         (terminal == nullptr || terminal != std::string_view("dumb"));
}

void run_command(const Invocation& invocation, Monitor& monitor, Result& result) {
  const Arguments& arguments = invocation.arguments;
  const unsigned threads = arguments.threads != 0
                               ? arguments.threads
                               : std::min(usable_cores(::getpid()), kUsualThreadsMax);
  Pipeline pipeline(monitor, threads, interrupts().token());
  LocalStorage disks(arguments.io, monitor, pipeline.records().memory());
  const auto allows = [&](ErrorId id) { return std::ranges::count(arguments.allowed, id) > 0; };
  const Encryption encryption(
      pipeline, arguments.encrypt_key,
      {.plain = allows(ErrorId::kNotEncrypted), .renamed = allows(ErrorId::kRenamed)});
  const std::unique_ptr<Storage> encrypted = through(encryption, disks);
  // A server keeps snapshots as they come. Its key is for the restores that it starts.
  Storage& storage = invocation.command.name == std::string_view("serve") ? disks : *encrypted;
  JournalStore journals;
  const std::shared_ptr<GpuHost> gpus = nvidia_host();
  const std::unique_ptr<EngineFactory> engines =
      make_engine_factory(*gpus, pipeline, {arguments.allowed, &result.report.warnings});
  const std::unique_ptr<Criu> criu = installed_criu(arguments.criu);
  const ReachPeer reach_peer = [&](PeerAddress address) {
    // The key that a journal names may have moved since.
    const std::optional<Path>& given = arguments.credentials.key_file;
    if (given && !address.key_file.empty()) address.key_file = *given;
    return through(encryption, make_remote_peer(address, pipeline, arguments.peer_timeout));
  };
  const LocationResolver locations{
      [&](const Path& directory) {
        return through(encryption, directory_repository(disks, directory));
      },
      reach_peer,
      [&] {
        // Only a job cannot wait for as long as the reader likes.
        std::optional<Duration> patience;
        if (arguments.pid)
          patience = std::max<Duration>(arguments.peer_timeout, std::chrono::seconds(1));
        return through(
            encryption,
            pipe_snapshot(disks, pipeline, arguments.spool.value_or(kUsualDiskSpool), patience));
      },
      arguments.credentials,
      [&](const std::string& bucket, const std::string& folder) {
        const s3::Settings settings;
        s3::refuse_blank_guards(settings);
        s3::Bucket::Options options{bucket, arguments.peer_timeout};
        options.memory = std::min(s3::Bucket::memory_for(threads),
                                  arguments.host_memory.value_or(spare_memory(::getpid()) / 4));
        return through(encryption, s3::bucket_repository(pipeline, settings, options, folder));
      }};

  std::optional<ProgressBar> bar;
  if (!invocation.output.quiet && can_redraw_lines()) bar.emplace(monitor);
  invocation.command.run(
      {{pipeline, storage, journals, *gpus, *engines, *criu, reach_peer, Privileges::current(),
        arguments.host_memory, result.report, arguments.allowed},
       locations},
      arguments, result);
}

}  // namespace

Result execute(const Invocation& invocation) {
  const Clock::time_point start = Clock::now();
  raise_open_file_limit();
  Result result;
  Monitor monitor(invocation.trace.has_value());
  UniqueFd trace;
  bool has_begun = false;
  try {
    if (invocation.trace) trace = open_output(*invocation.trace, O_TRUNC);
    if (const std::optional<Path>& file = invocation.arguments.metrics_file)
      check_metrics_file(*file);
    invocation.hooks.run_before(invocation.command.name, invocation.arguments.pid);
    has_begun = true;
    run_command(invocation, monitor, result);
  } catch (...) {
    result.error = current_error();
  }
  monitor.begin_phase("", "");
  result.seconds = seconds_since(start);
  if (monitor.gauges().sent_bytes > 0) result.sent_bytes = monitor.gauges().sent_bytes;
  result.phases = monitor.phases();
  result.limited_by = monitor.limiting_stage();
  try {
    if (trace) write_all(trace.get(), text_bytes(monitor.trace().to_json()), *invocation.trace);
  } catch (const Error& error) {
    log::note(error.what());  // the job's outcome stands
  }
  record_metrics(invocation, result);
  if (has_begun)
    result.after_status =
        invocation.hooks.run_after(invocation.command.name, invocation.arguments.pid, result);
  return result;
}

}  // namespace ckpt
