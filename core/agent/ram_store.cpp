#include "core/agent/ram_store.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace ckpt::agent {
namespace {

constexpr std::size_t kPage = 4 * kKiB;
constexpr std::size_t kHugePage = 2 * kMiB;
constexpr std::size_t kFaultStep = 8 * kMiB;
// Far enough that the copy never waits; near enough that zeros never cost much memory.
constexpr std::size_t kFaultLead = 512 * kMiB;
constexpr std::size_t kZeroRunBytes = 64 * kMiB;
constexpr std::size_t kFreeStep = 64 * kMiB;

std::byte* map_on_huge_pages(std::size_t size) {
  void* mapped =
      ::mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  std::byte* aligned = static_cast<std::byte*>(mapped) + head;
  if (head > 0) ::munmap(mapped, head);
  ::munmap(aligned + size, kHugePage - head);
  ::madvise(aligned, size, MADV_HUGEPAGE);
  // A forked child cannot use the image, and sharing it would make the next checkpoint copy it.
  ::madvise(aligned, size, MADV_DONTFORK);
  return aligned;
}

}  // namespace

std::byte* RamStore::map(std::size_t size, unsigned threads, const cpu_set_t& cpus) {
  finish();
  size = round_up(size, kPage);
  std::byte* image = size <= kept_.size() ? kept_.data() : map_on_huge_pages(size);
  if (image == nullptr) return nullptr;
  reused_bytes_ = 0;
  if (image == kept_.data()) {
    if (size < kept_.size()) ::munmap(image + size, kept_.size() - size);
    reused_bytes_ = size;
    kept_ = {};
  } else if (!kept_.empty() && ::mremap(kept_.data(), kept_.size(), kept_.size(),
                                        MREMAP_MAYMOVE | MREMAP_FIXED, image) != MAP_FAILED) {
    reused_bytes_ = std::exchange(kept_, {}).size();
  }
  free_all();

  image_ = image;
  size_ = size;
  zero_run_start_ = 0;
  written_up_to_ = 0;
  next_to_fault_ = reused_bytes_;
  finishing_ = false;
  for (std::size_t i = 0; i < std::min<std::size_t>(threads, faulters_.size()); ++i) {
    if (reused_bytes_ < size) faulters_[i].start<&RamStore::fault_ahead>(this, cpus);
  }
  return image;
}

void RamStore::fault_ahead() {
  for (;;) {
    const std::size_t at = next_to_fault_.fetch_add(kFaultStep);
    if (at >= size_) return;
    while (!finishing_ && at > written_up_to_ + kFaultLead) ::usleep(200);
    if (finishing_) return;
    const std::size_t end = std::min(size_, at + kFaultStep);
    if (end <= written_up_to_) continue;
    if (::madvise(image_ + at, end - at, MADV_POPULATE_WRITE) == 0) continue;
    // Before Linux 5.14. The atomic changes nothing, even if the copy is at this page too.
    for (std::size_t page = at; page < end; page += kPage) {
      __atomic_fetch_or(reinterpret_cast<unsigned char*>(image_ + page), 0, __ATOMIC_RELAXED);
    }
  }
}

void RamStore::put(CopyTeam& team, std::byte* to, const std::byte* from, std::size_t size) {
  const auto offset = static_cast<std::size_t>(to - image_);
  const bool untouched = offset >= std::max<std::size_t>(written_up_to_, reused_bytes_);
  // Before a copy that goes backwards, which may land within the run.
  if (!untouched) release_zero_run();
  const bool wrote =
      team.run({to, from, size, /*evict_source=*/true,
                untouched ? Copy::SkipZeros::kAlways : Copy::SkipZeros::kIfAlreadyZero});
  if (wrote || !untouched) {
    // The run ends where this copy begins: what lies beyond must not be released.
    if (untouched) release_zero_run();
    written_up_to_ = std::max<std::size_t>(written_up_to_, offset + size);
    zero_run_start_ = written_up_to_;
    return;
  }
  written_up_to_ = offset + size;
  if (written_up_to_ - zero_run_start_ >= kZeroRunBytes) release_zero_run();
}

// Gives back the pages that were faulted in for what turned out to be zeros.
void RamStore::release_zero_run() {
  const std::size_t begin = round_up(std::max(zero_run_start_, reused_bytes_), kHugePage);
  const std::size_t end = round_down(written_up_to_, kHugePage);
  if (begin >= end) return;
  ::madvise(image_ + begin, end - begin, MADV_DONTNEED);
  zero_run_start_ = end;
}

void RamStore::finish() {
  if (image_ == nullptr) return;
  finishing_ = true;
  for (Thread& faulter : faulters_) faulter.join();
  written_up_to_ = size_;
  release_zero_run();
  image_ = nullptr;
  size_ = 0;
}

void RamStore::unmap(std::byte* image, std::size_t size, bool keep) {
  finish();
  const MutableBytes memory(image, round_up(size, kPage));
  if (keep && kept_.empty()) {
    kept_ = memory;
    return;
  }
  freer_.join();
  doomed_ = memory;
  if (!freer_.start<&RamStore::free_doomed>(this, {})) free_doomed();
}

void RamStore::free_doomed() {
  // In steps, so that the job's own mmap calls do not wait behind one long munmap.
  for (std::size_t at = 0; at < doomed_.size(); at += kFreeStep) {
    ::madvise(doomed_.data() + at, std::min(kFreeStep, doomed_.size() - at), MADV_DONTNEED);
  }
  ::munmap(doomed_.data(), doomed_.size());
}

void RamStore::free_all() {
  freer_.join();
  if (!kept_.empty()) ::munmap(kept_.data(), kept_.size());
  kept_ = {};
}

}  // namespace ckpt::agent
