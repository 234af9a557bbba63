#pragma once

#include <mutex>
#include <vector>

#include "core/gpu/kernel_module.h"
#include "core/tracker/driver.h"
#include "core/tracker/push_buffer.h"

namespace ckpt::tracker {

/// Lets the GPU interrupt a restored process's kernels again, which ranks on one GPU depend on:
/// each one's kernel waits for the other's. When driver 580 restores a context, it leaves out the
/// trap handler and the preemption mode that it sets when it makes one. This notes both, and sends
/// them again. It does nothing with a driver that it does not see do just that. Thread-safe.
class Preemption {
 public:
  /// For each of the driver's requests to its kernel module that has succeeded.
  void follow(int fd, unsigned long request, const void* argument);
  /// Call it soon after a context has been made, before its first orders are overwritten.
  void note_new_contexts();

  /// Whether the driver has restored a context since the last finish(), and not set its mode.
  bool is_lost();
  /// Call it for each context that has been restored, while that is current and has no work.
  Failure set_trap_handler();
  Failure finish();

 private:
  struct Mode {  // NV2080_CTRL_GR_SET_CTXSW_PREEMPTION_MODE_PARAMS
    static constexpr std::uint32_t kCommand = 0x20801210;

    std::uint32_t flags = 0;
    kernel_module::Handle group = 0;
    std::array<std::uint64_t, 3> other{};
  };
  // A restore keeps all handles but the client's.
  struct Group {
    Mode mode;
    kernel_module::Handle subdevice = 0;
    kernel_module::Handle client = 0;
    int fd = -1;
    bool is_lost = false;
  };
  struct Buffer {
    std::span<push_buffer::Word> words;
    push_buffer::TrapSetup setup{};
  };

  bool replace(const push_buffer::InlineCopy& copy);

  std::mutex mutex_;
  std::vector<Group> groups_;
  std::vector<Buffer> buffers_;
};

}  // namespace ckpt::tracker
