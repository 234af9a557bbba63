// A job can mark stretches of its code in which it must not be saved, as Python's ckpt.hold() does.
// See docs/replicas.md.

#include <fcntl.h>
#include <fmt/core.h>

#include <set>

#include "core/base/wait.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace consent {

constexpr std::string_view kTarget = "/memfd:ckpt-hold (deleted)";
// A job locks the entrance for a moment before it locks the hold. Without an entrance to close,
// stretches that overlap would never give ckpt its turn.
constexpr off_t kEntrance = 0;
constexpr off_t kHold = 1;
constexpr Duration kFirstPatience = std::chrono::seconds(1);

Error job_is_busy(pid_t pid) {
  return {Outcome::kUndone, fmt::format("process {} has asked not to be saved just now", pid),
          "Try again, or raise --lock-timeout.", ErrorId::kJobBusy};
}

bool set_lock(const UniqueFd& file, short type, off_t byte) {
  struct flock range {
    .l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1
  };
  return ::fcntl(file.get(), F_OFD_SETLK, &range) == 0;
}

// Empty if the descriptor is another file's by now.
UniqueFd open_again(const OpenFile& file) {
  const UniqueFd handle = try_open(proc_path(file.pid, fmt::format("fd/{}", file.fd)), O_PATH);
  const Path link = path_through(handle.get());
  return link_target(link) == kTarget ? open_file(link, O_RDWR) : UniqueFd();
}

// Waits until the job is in no such stretch. It can begin none until the result is destroyed.
// A `timeout` of 0 is no limit.
std::vector<UniqueFd> await_consent(const DescriptorTables& job, Duration timeout,
                                    const Cancellation& cancellation) {
  std::vector<UniqueFd> files;
  std::vector<pid_t> owners;
  std::set<ino_t> seen;
  for (const OpenFile& file : all_files(job)) {
    UniqueFd fd = file.target == kTarget ? open_again(file) : UniqueFd();
    if (!fd || !seen.insert(stat_of(fd.get()).st_ino).second) continue;
    files.push_back(std::move(fd));
    owners.push_back(file.pid);
  }
  const Clock::time_point start = Clock::now();
  Duration patience = kFirstPatience;
  Clock::time_point closed_at = start;
  const auto try_to_take_all = [&] {
    pid_t busy = 0;
    for (std::size_t i = 0; i < files.size(); ++i) {
      if (!set_lock(files[i], F_WRLCK, kEntrance) || !set_lock(files[i], F_WRLCK, kHold))
        busy = owners[i];
    }
    if (busy == 0) return true;
    if (timeout != Duration(0) && Clock::now() - start > timeout) throw job_is_busy(busy);
    // A process inside such a stretch may be waiting for one that we keep from entering its own.
    if (Clock::now() - closed_at > patience) {
      for (const UniqueFd& file : files) {
        for (const off_t byte : {kHold, kEntrance}) set_lock(file, F_UNLCK, byte);
      }
      closed_at = Clock::now();
      patience += patience / 2;
    }
    return false;
  };
  poll_until(try_to_take_all, "the job to allow a snapshot", cancellation);
  return files;
}

class Consent final : public Capture {
 public:
  explicit Consent(const CaptureScope& scope) : scope_(scope) {}

  void before_pause(const JobResources& job) override {
    locks_ = await_consent(job.descriptors, scope_.lock_timeout, scope_.pipeline.cancellation());
  }
  // A process that has only just started has a file that we have not locked.
  void after_freeze(const JobResources& job) override {
    for (const OpenFile& file : all_files(job.descriptors)) {
      if (file.target == kTarget && file.info.find("\nlock:") != std::string::npos)
        throw job_is_busy(file.pid);
    }
  }
  void release() override { locks_.clear(); }

 private:
  const CaptureScope& scope_;
  std::vector<UniqueFd> locks_;
};

}  // namespace consent

const Kind kConsent = {.capture = make<consent::Consent>};

}  // namespace ckpt::kinds
