#include "tools/ckpt/execute.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/base/log.h"
#include "core/os/host.h"
#include "core/os/output_file.h"
#include "tools/ckpt/interrupts.h"
#include "tools/ckpt/metrics_file.h"
#include "tools/ckpt/progress_bar.h"
#include "tools/service/places.h"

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
  HostPlaces places(pipeline,
                    {.io = arguments.io,
                     .credentials = arguments.credentials,
                     .peer_timeout = arguments.peer_timeout,
                     .encrypt_key = arguments.encrypt_key,
                     .allowed = arguments.allowed,
                     .leaves_envelopes_shut = invocation.command.name == std::string_view("serve"),
                     .has_job_waiting = arguments.pid.has_value(),
                     .spool = arguments.spool,
                     .host_memory = arguments.host_memory});
  JournalStore journals;
  const std::shared_ptr<GpuHost> gpus = nvidia_host();
  const std::unique_ptr<EngineFactory> engines =
      make_engine_factory(*gpus, pipeline, {arguments.allowed, &result.report.warnings});
  const std::unique_ptr<Criu> criu = installed_criu(arguments.criu);

  std::optional<ProgressBar> bar;
  if (!invocation.output.quiet && can_redraw_lines()) bar.emplace(monitor);
  invocation.command.run(
      {{pipeline, places.drafts(), journals, *gpus, *engines, *criu, places, Privileges::current(),
        arguments.host_memory, result.report, arguments.allowed},
       places.disks()},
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
