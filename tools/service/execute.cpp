#include "tools/service/execute.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/os/host.h"
#include "core/os/output_file.h"
#include "tools/service/interrupts.h"
#include "tools/service/metrics_file.h"
#include "tools/service/places.h"
#include "tools/service/progress_bar.h"

namespace ckpt::service {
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

void wire_and_run(const Request& request, Monitor& monitor, Result& result) {
  const Settings& settings = request.settings;
  const unsigned threads = settings.threads != 0
                               ? settings.threads
                               : std::min(usable_cores(::getpid()), kUsualThreadsMax);
  Pipeline pipeline(monitor, threads, interrupts().token());
  HostPlaces places(pipeline, request);
  JournalStore journals;
  const std::shared_ptr<GpuHost> gpus = nvidia_host();
  const std::unique_ptr<EngineFactory> engines =
      make_engine_factory(*gpus, pipeline, {settings.allowed, &result.report.warnings});
  const std::unique_ptr<Criu> criu = installed_criu(settings.criu);
  std::optional<ProgressBar> bar;
  if (settings.shows_progress && can_redraw_lines()) bar.emplace(monitor);
  dispatch({{pipeline, places.drafts(), journals, *gpus, *engines, *criu, places,
             Privileges::current(), settings, result.report},
            settings,
            places.disks(),
            places.cache(),
            result},
           request.verb);
}

}  // namespace

Result execute(const Request& request) {
  const Clock::time_point start = Clock::now();
  raise_open_file_limit();
  Result result;
  Monitor monitor(request.settings.trace.has_value());
  UniqueFd trace;
  bool has_begun = false;
  try {
    if (request.settings.trace) trace = open_output(*request.settings.trace, O_TRUNC);
    if (const std::optional<Path>& file = request.settings.metrics_file) check_metrics_file(*file);
    request.settings.hooks.run_before(request.name(), request.pid());
    has_begun = true;
    wire_and_run(request, monitor, result);
  } catch (...) {
    result.error = current_error();
  }
  monitor.begin_phase("", "");
  result.seconds = seconds_since(start);
  if (monitor.gauges().sent_bytes > 0) result.sent_bytes = monitor.gauges().sent_bytes;
  result.phases = monitor.phases();
  result.limited_by = monitor.limiting_stage();
  // If this fails, the job's outcome stands.
  log::if_fails(log::note, [&] {
    if (trace)
      write_all(trace.get(), text_bytes(monitor.trace().to_json()), *request.settings.trace);
  });
  record_metrics(request, result);
  if (has_begun)
    result.after_status = request.settings.hooks.run_after(request.name(), request.pid(), result);
  return result;
}

}  // namespace ckpt::service
