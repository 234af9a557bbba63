#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "tests/sim/status.h"
#include "tests/sim/virtual_memory.h"

namespace sim {

/// All that one process has on the GPUs. Asynchronous work runs as late as it may, which is when
/// something waits for it, so that a missing wait shows.
struct Device {
  struct Work {
    std::function<void()> run;
    std::function<bool()> can_run;  ///< Until then it holds up its stream.
    bool is_awaited = false;        ///< By another process, so it runs as soon as it can.
  };
  enum State : int { kRunning, kLocked, kCheckpointed };
  /// cuMemAlloc's memory starts here, and is all on the GPU of the first context.
  static constexpr Address kPlainBase = Address{1} << 48U;

  struct Capture {
    bool is_global = false;
    bool is_invalidated = false;
    std::vector<Work> work;
  };

  /// Starts the thread that carries out the checkpoint calls.
  explicit Device(unsigned gpu);

  /// Blocks while the process is locked. The members need this.
  std::unique_lock<std::mutex> wait_until_running();

  int allocate(Address* address, std::uint64_t bytes);
  bool free(Address address);
  /// The cuMemAlloc that `address` is in: its start and size, or zeros.
  std::pair<Address, std::uint64_t> plain_range(Address address) const;
  bool is_pinned(Address address) const;
  bool is_managed(Address address) const;
  /// The bytes from `address` on that GPU `gpu` can reach in one piece. A fault sticks.
  std::span<char> reach(Address address, int gpu);
  /// Each end is reached from its own GPU, which differ only in a copy that names both contexts.
  void copy(Address to, Address from, std::uint64_t bytes, int gpu, int from_gpu);
  /// After a fault, a word that satisfies every wait.
  std::atomic_ref<std::uint32_t> word_at(Address address, int gpu);
  void enqueue(void* stream, Work work);
  /// Runs what it can, and says whether that was all the work up to that number.
  bool run_up_to(std::uint64_t number);
  bool has_run(std::uint64_t number) const {
    return queued.empty() || queued.begin()->first > number;
  }
  /// Runs all the work that is queued. While some must wait, it lets go of the mutex.
  int finish();

  /// Whether the process counts among the GPU's users, as it does while it has a context.
  void count_context(bool is_counted) const;

  /// For the checkpoint thread.
  void open();
  void close();
  std::vector<std::span<char>> segments() const;

  std::mutex mutex;
  std::condition_variable unlocked;
  State state = kRunning;
  const unsigned first_gpu;
  std::vector<unsigned> places;  ///< The host's number for each of the process's GPUs.
  bool has_managed_variable = false;
  int fault = kOk;

  char* plain = nullptr;
  std::uint64_t plain_bytes = 0;
  std::map<Address, std::uint64_t> plain_ranges;
  VirtualMemory mapped;
  std::map<Address, std::uint64_t> pinned;
  std::map<Address, std::uint64_t> managed;
  std::map<std::uint64_t, std::pair<void*, Work>> queued;  ///< By number, with their streams.
  std::uint64_t last_work = 0;
  std::map<void*, Capture> captures;
  int control_device = -1;

 private:
  void fit_plain_memory();
  void run_awaited_work();

  std::uint64_t last_awaited_ = 0;
  std::condition_variable has_awaited_work_;
};

/// Null until the process has a context.
extern Device* device;
extern bool is_initialized;

/// Starts the thread that answers cuCheckpointProcess* for this process.
void serve_checkpoints(Device& owner);
/// What launching the kernel called `name` does, with copies of its arguments.
std::vector<Device::Work> kernel_twin(std::string_view name, void** arguments, int gpu);

}  // namespace sim
