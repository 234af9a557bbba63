#include "tools/service/metrics_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include "core/base/log.h"
#include "core/base/wait.h"

namespace ckpt::service {
namespace {

constexpr std::uint64_t kFileBytesMax = 16 * kMiB;

// Not on the file itself, which is replaced, and which others can open. The collector reads only
// names that end in .prom.
UniqueFd lock_beside(const Path& file) {
  // A command needs it for a millisecond, and whoever can write beside the file can keep it.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(2);
  const std::string path = file.string() + ".lock";
  for (; Clock::now() < deadline; std::this_thread::sleep_for(kPollInterval)) {
    UniqueFd lock = try_open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK);
    if (!lock && errno != EWOULDBLOCK)
      throw os_error("write " + file.string(), errno).as(Outcome::kRefused);
    if (lock && (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)) return lock;
  }
  throw Error(Outcome::kRefused, file.string() + " is not updated: another process holds " + path,
              "End that process.", ErrorId::kInUse);
}

void count(Metrics& metrics, const Request& request, const Result& result) {
  const std::string name = request.name();
  const Metrics::Labels command = {{"command", name}};
  const Report& report = result.report;
  metrics.add("ckpt_commands_total",
              {{"command", name}, {"result", result.error ? to_string(result.error->id()) : "ok"}});
  metrics.observe("ckpt_command_duration_seconds", command, result.seconds);
  if (report.paused_seconds) {
    metrics.observe("ckpt_pause_seconds", command,
                    *report.paused_seconds + report.precopy_paused_seconds.value_or(0));
  }
  if (result.error) return;
  const auto* save = std::get_if<SaveJob>(&request.verb);
  if (report.raw_bytes && report.stored_bytes) {
    const std::uint64_t shared = save != nullptr ? report.shared_bytes.value_or(0) : 0;
    metrics.add("ckpt_raw_bytes_total", command, static_cast<double>(*report.raw_bytes));
    metrics.add("ckpt_stored_bytes_total", command,
                static_cast<double>(*report.stored_bytes - shared));
  }
  if (save == nullptr) return;
  Metrics::Labels labels;
  for (const KeyValue& label : save->labels) labels[label.key] = label.value;
  metrics.note_snapshot(save->to.address(), labels);
}

}  // namespace

void update_metrics_file(const Path& file, const std::function<void(Metrics&)>& change) {
  const UniqueFd lock = lock_beside(file);
  Metrics metrics;
  std::error_code missing;
  if (exists(std::filesystem::status(file, missing)) &&
      (std::filesystem::file_size(file, missing) > kFileBytesMax ||
       !metrics.load(read_text(file).value_or("?")))) {
    throw Error(Outcome::kRefused, file.string() + " holds something other than ckpt's metrics",
                "Give --metrics-file a file of its own.", ErrorId::kBadPath);
  }
  change(metrics);
  replace_text(file, metrics.text(), false, 0644);
}

void record_metrics(const Request& request, const Result& result) noexcept {
  const std::optional<Path>& file = request.settings.metrics_file;
  log::if_fails(log::note, [&] {
    if (file)
      update_metrics_file(*file, [&](Metrics& metrics) { count(metrics, request, result); });
  });
}

}  // namespace ckpt::service
