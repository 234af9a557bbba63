#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "core/gpu/kernel_module.h"
#include "core/tracker/driver.h"
#include "core/tracker/protocol.h"
#include "core/tracker/session/push_buffer.h"

namespace ckpt::tracker {

/// Lets the GPU interrupt a restored process's kernels again, which it must whenever another
/// context has work. When driver 580 restores a context, it leaves out the trap handler and the
/// preemption mode that it sets when it makes one. This notes both, and sends them again. It
/// publishes in the status whether that is due, and whether it can be done. Thread-safe.
class Preemption {
 public:
  explicit Preemption(Status& status) : status_(status) {}

  /// For each of the driver's requests to its kernel module that has succeeded.
  void follow(int fd, unsigned long request, const void* argument);

  /// `contexts` are all that the process has, and the gate is closed. It succeeds only if the GPU
  /// took the orders and the kernel module reports the mode. Changes the thread's context.
  Failure restore(std::span<void* const> contexts);
  /// The job runs again, so a repair that has failed is no longer due.
  void accept_failure();

 private:
  struct Mode {  // NV2080_CTRL_GR_SET_CTXSW_PREEMPTION_MODE_PARAMS
    static constexpr std::uint32_t kCommand = 0x20801210;

    std::uint32_t flags = 0;
    kernel_module::Handle group = 0;
    std::uint32_t graphics = 0;
    std::uint32_t compute = 0;
    std::array<std::uint64_t, 2> route{};
  };
  // A context's channels. A restore keeps all handles but the client's, and the buffer's address.
  struct Group {
    Mode mode;
    kernel_module::Handle subdevice = 0;
    kernel_module::Handle client = 0;
    kernel_module::Handle channel = 0;
    int fd = -1;
    bool is_lost = false;
    std::span<push_buffer::Word> buffer;  // empty until `setup` has been found in it
    push_buffer::TrapSetup setup{};
    int looks_left = 0;

    // Nothing if the kernel module does not tell.
    std::optional<bool> has_its_mode() const;
  };

  // The caller of these holds `mutex_`.
  void note_allocation(int fd, const kernel_module::Allocation& made);
  void note_mode(int fd, const kernel_module::Control& done);
  void look_for_trap_setup(Group& group);
  void publish();

  void settle();
  Failure set_trap_handler();
  bool replace(const push_buffer::InlineCopy& copy);

  Status& status_;
  std::mutex mutex_;
  std::vector<Group> groups_;
  std::atomic<bool> is_looking_ = false;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace ckpt::tracker
