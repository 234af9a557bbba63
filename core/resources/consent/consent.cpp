// A job can mark stretches of its code in which it must not be saved, as Python's
// ckpt.no_snapshot() does, and moments at which it would like to be. See docs/replicas.md.

#include <fcntl.h>
#include <fmt/core.h>

#include <optional>

#include "core/base/wait.h"
#include "core/resources/consent/job_memfds.h"
#include "core/resources/consent/readiness.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace consent {

constexpr std::string_view kName = "ckpt-hold";
// A job locks the entrance for a moment before it locks the hold. Without an entrance to close,
// stretches that overlap would never give ckpt its turn.
constexpr off_t kEntrance = 0;
constexpr off_t kHold = 1;
constexpr Duration kFirstPatience = std::chrono::seconds(1);

Error job_is_busy(pid_t pid) {
  return {Outcome::kUndone, fmt::format("process {} has asked not to be saved just now", pid),
          "Try again, or raise --lock-timeout.", ErrorId::kJobBusy};
}

// Waits until the job is in no such stretch. It can begin none until `files` are closed.
// A `timeout` of 0 is no limit.
void await_consent(const std::vector<JobMemfd>& files, Duration timeout,
                   const Cancellation& cancellation) {
  const Clock::time_point start = Clock::now();
  Duration patience = kFirstPatience;
  Clock::time_point closed_at = start;
  const auto try_to_take_all = [&] {
    pid_t busy = 0;
    for (const JobMemfd& file : files) {
      if (!file.set_lock(F_WRLCK, kEntrance, 1) || !file.set_lock(F_WRLCK, kHold, 1))
        busy = file.owner;
    }
    if (busy == 0) return true;
    if (timeout != Duration(0) && Clock::now() - start > timeout) throw job_is_busy(busy);
    // A process inside such a stretch may be waiting for one that we keep from entering its own.
    if (Clock::now() - closed_at > patience) {
      for (const JobMemfd& file : files) file.set_lock(F_UNLCK, 0, 0);
      closed_at = Clock::now();
      patience += patience / 2;
    }
    return false;
  };
  poll_until(try_to_take_all, "the job to allow a snapshot", cancellation);
}

class Consent final : public Capture {
 public:
  explicit Consent(const CaptureScope& scope) : scope_(scope) {}

  void before_pause(const JobResources& job) override {
    locks_ = open_job_memfds(job.tree, kName);
    ready_.emplace(job.tree, scope_.lock_timeout, scope_.pipeline.cancellation());
    await_consent(locks_, scope_.lock_timeout, scope_.pipeline.cancellation());
  }
  // A process that has only just started has a file that we have not locked.
  void after_freeze(const JobResources& job) override {
    const std::string target = memfd_link(kName);
    for (const OpenFile& file : all_files(job.descriptors)) {
      if (file.target == target && file.info.find("\nlock:") != std::string::npos)
        throw job_is_busy(file.pid);
    }
  }
  void release() override {
    locks_.clear();
    ready_.reset();
  }

 private:
  const CaptureScope& scope_;
  std::vector<JobMemfd> locks_;
  std::optional<ReadyJob> ready_;
};

}  // namespace consent

const Kind kConsent = {.capture = make<consent::Consent>};

}  // namespace ckpt::kinds
