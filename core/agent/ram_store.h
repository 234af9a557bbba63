#pragma once

#include "core/agent/copy_team.h"

namespace ckpt::agent {

/// Provides the driver's image in the job's own memory, faster than the driver does: on huge
/// pages, faulted in ahead of the copy, with zeros left out. The bytes lie where the driver expects
/// them, so any other tool can dump or restore the job. One caller at a time.
class RamStore {
 public:
  /// Memory for an image, from the kept buffer if there is one. Null if there is none to be had.
  std::byte* map(std::size_t size, unsigned threads, const cpu_set_t& cpus);
  /// Copies into the image that map() returned last.
  void put(CopyTeam& team, std::byte* to, const std::byte* from, std::size_t size);
  /// Ends the work on that image.
  void finish();

  /// Takes back an image, to keep it for the next map() or to free it in the background.
  void unmap(std::byte* image, std::size_t size, bool keep);
  /// Frees the kept buffer, and waits until all freeing is done.
  void free_all();

  std::size_t kept_bytes() const { return kept_.size(); }
  bool is_filling(const std::byte* address) const {
    return address >= image_ && address < image_ + size_;
  }

 private:
  void fault_ahead();
  void release_zero_run();
  void free_doomed();

  std::byte* image_ = nullptr;
  std::size_t size_ = 0;
  std::size_t reused_bytes_ = 0;  // this much of the image holds an earlier checkpoint's bytes
  std::size_t zero_run_start_ = 0;
  std::atomic<std::size_t> written_up_to_ = 0;
  std::atomic<std::size_t> next_to_fault_ = 0;
  std::atomic<bool> finishing_ = false;
  std::array<Thread, 4> faulters_{};

  MutableBytes kept_;
  MutableBytes doomed_;
  Thread freer_;
};

}  // namespace ckpt::agent
