#include "io/memory_view.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <csignal>
#include <vector>

#include "core/base/error.h"
#include "core/base/scope_exit.h"

namespace ckpt {

namespace {

constexpr std::uint64_t kPageBytes = 4 * kKiB;
// The kernel maps this much around each page that is asked for.
constexpr std::uint64_t kFaultAroundBytes = 64 * kKiB;

thread_local sigjmp_buf* bus_error_exit = nullptr;

void on_bus_error(int signal) {
  if (bus_error_exit != nullptr) siglongjmp(*bus_error_exit, 1);
  static_cast<void>(std::signal(signal, SIG_DFL));
  static_cast<void>(std::raise(signal));
}

// False if someone cuts the file short meanwhile.
bool copy_from_file(const std::byte* from, MutableBytes into) {
  static const bool kIsGuarded = [] {
    struct sigaction action {};
    action.sa_handler = on_bus_error;
    return ::sigaction(SIGBUS, &action, nullptr) == 0;
  }();
  if (!kIsGuarded) return false;
  sigjmp_buf exit;
  const ScopeExit unguard([] { bus_error_exit = nullptr; });
  if (sigsetjmp(exit, 1) != 0) return false;
  bus_error_exit = &exit;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(into.data(), from, into.size());
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return true;
}

}  // namespace

MemoryView::MemoryView(int fd, std::uint64_t bytes) {
  // mincore tells the truth only to a file's owner.
  struct stat status {};
  if (::fstat(fd, &status) != 0 || status.st_uid != ::geteuid()) return;
  try {
    mapping_ = Mapping::read_only(fd, bytes);
  } catch (const Error&) {
    return;  // short of address space, so read() declines
  }
  // This keeps the kernel from counting the pages as used when they are unmapped.
  ::madvise(mapping_.bytes().data(), mapping_.bytes().size(), MADV_SEQUENTIAL);
}

bool MemoryView::read(std::uint64_t offset, MutableBytes into) const {
  const MutableBytes all = mapping_.bytes();
  if (offset > all.size() || into.size() > all.size() - offset) return false;
  // Touching a hole would fill it.
  std::vector<unsigned char> pages(round_up(into.size(), kPageBytes) / kPageBytes);
  if (::mincore(all.data() + offset, into.size(), pages.data()) != 0 ||
      !std::ranges::all_of(pages, [](unsigned char page) { return (page & 1U) != 0; })) {
    return false;
  }
  const bool copied = copy_from_file(all.data() + offset, into);
  // Mapped pages would count as ours when the kernel looks for a process to kill.
  const std::uint64_t begin = minus_or_zero(offset, kFaultAroundBytes);
  const std::uint64_t end = std::min(offset + into.size() + kFaultAroundBytes, all.size());
  ::madvise(all.data() + begin, end - begin, MADV_DONTNEED);
  return copied;
}

}  // namespace ckpt
