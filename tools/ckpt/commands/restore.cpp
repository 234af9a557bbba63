#include "core/job/verbs/restore.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

constexpr Duration kUsualTimeout = std::chrono::seconds(60);

void run(const Services& services, const Arguments& arguments, Result& result) {
  RestoreOptions options{
      .site = site_of(arguments),
      .gpus = arguments.gpu_choice(),
      .wait_for_gpu = arguments.pause.wait_for_gpu,
      // A link that is being mended shows no progress.
      .timeout = arguments.timeout.value_or(std::max(kUsualTimeout, arguments.peer_timeout)),
      .arrival = arguments.arrival.value_or(""),
      .identity = {arguments.values, arguments.signal.number}};
  // A process keeps the environment that it was started with, so it gets the new one as its values.
  if (arguments.container && arguments.container->spec)
    options.identity.environment = arguments.container->spec->environment;
  use_source(services, arguments, result,
             [&](const SnapshotRef& source) { result.files = restore(services, source, options); });
  for (const auto& [path, aside] : result.files->moved_aside)
    log::event(fmt::format("moved {} to {}", path, aside));
  if (const std::size_t count = result.files->restored.size())
    log::note(fmt::format("put back {} of the job's files", count));
  log::note("restored " + summarize(services));
  result.text = fmt::format("{}\n", *services.report.pid);
  result.text_is_commentary = false;
}

}  // namespace

std::vector<Parameter> restore_parameters() {
  return {
      {"--clone", &Arguments::clone,
       "Run beside the original, with its own PIDs, network and /dev/shm"},
      {"--netns", &Arguments::network, "Join this network namespace"},
      {"--gpu", &Arguments::gpus, "The GPUs to use, by number or UUID; one for each that it had"},
      {"--pidfile", &Arguments::pid_file, "Write the job's PID here once it runs"},
      {"--stdout", &Arguments::standard_output, "Append the job's standard output here"},
      {"--stderr", &Arguments::standard_error, "Append the job's standard error here"},
      {"--set", &Arguments::values, "A value for the job to read; repeatable"},
      {"--signal", &Arguments::signal, "Tell the job's top process with this signal"}};
}

void use_source(const Services& services, const Arguments& arguments, Result& result,
                const std::function<void(const SnapshotRef&)>& use) {
  use_newest_whole(services.pipeline, services.places, *arguments.from,
                   result.passed_over.emplace(), [&](const SnapshotRef& source) {
                     services.report = {};
                     use(source);
                     if (!result.location) result.location = source.address();
                   });
}

RestoreSite site_of(const Arguments& arguments) {
  const bool is_arriving = arguments.arrival.has_value();
  return {arguments.clone,
          arguments.network,
          is_arriving,
          {arguments.standard_output, arguments.standard_error,
           arguments.wait || arguments.container, is_arriving},
          arguments.pid_file,
          arguments.restore_files,
          arguments.container};
}

Arrival arrival_of(const Arguments& arguments) {
  return {"",
          arguments.clone,
          arguments.network.value_or(""),
          arguments.pid_file.value_or(""),
          arguments.standard_output.value_or(""),
          arguments.standard_error.value_or(""),
          arguments.gpus,
          static_cast<std::uint64_t>(arguments.pause.wait_for_gpu.count()),
          arguments.allowed,
          arguments.values,
          arguments.signal.number};
}

Command restore_command() {
  return {"restore",
          "Start a saved job again, and print its PID",
          "ckpt restore --from /nvme/snap",
          Command::Kind::kTouches,
          std::vector<Parameter>{
              {"--from", &Arguments::from, "The snapshot, or a series", Parameter::Need::kRequired},
              {"--restore-files", &Arguments::restore_files,
               "Put back the saved files that differ, and move aside what is there"},
              {"--wait", &Arguments::wait,
               "Stay in the foreground, forward signals, and exit with the job's status"},
              {"--timeout", &Arguments::timeout,
               "Give up after this long without progress (default: 60s; 0 is no limit)"},
              {"--arrival", &Arguments::arrival, "", Parameter::Need::kInternal}} +
              restore_parameters(),
          run};
}

}  // namespace ckpt
