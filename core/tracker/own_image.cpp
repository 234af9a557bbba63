#include "core/tracker/own_image.h"

#include <elf.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "core/tracker/memory/owned.h"
#include "core/tracker/protocol.h"

extern "C" [[gnu::visibility("hidden")]] std::byte __ehdr_start[];

namespace ckpt::tracker {
namespace {

constexpr std::uint64_t kPage = 4 * kKiB;

int protection_of(const Elf64_Phdr& segment) {
  return PROT_READ | ((segment.p_flags & PF_W) != 0 ? PROT_WRITE : 0) |
         ((segment.p_flags & PF_X) != 0 ? PROT_EXEC : 0);
}

}  // namespace

void detach_from_own_file() {
  // Writing past this limit would kill the job with SIGXFSZ.
  rlimit file_size{};
  if (::getrlimit(RLIMIT_FSIZE, &file_size) != 0 || file_size.rlim_cur < 16 * kMiB) return;
  const Descriptor copy(::memfd_create(kLibraryName, MFD_CLOEXEC));

  std::byte* const base = __ehdr_start;
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(base);
  const std::span segments(reinterpret_cast<const Elf64_Phdr*>(base + header.e_phoff),
                           header.e_phnum);
  for (const Elf64_Phdr& segment : segments) {
    const std::uint64_t begin = round_down(segment.p_vaddr, kPage);
    const std::uint64_t end = segment.p_vaddr + segment.p_filesz;
    if (segment.p_type == PT_GNU_RELRO)
      ::mprotect(base + begin, round_down(segment.p_vaddr + segment.p_memsz, kPage) - begin,
                 PROT_READ);
    if (segment.p_type != PT_LOAD) continue;
    const std::size_t size = round_up(end, kPage) - begin;
    const auto offset = static_cast<off_t>(begin);
    if (::pwrite(copy.get(), base + begin, size, offset) != static_cast<ssize_t>(size)) return;
    // In two steps, since a MAP_FIXED that fails may leave a hole. The bytes are the same, so this
    // very code runs on.
    void* pages = ::mmap(nullptr, size, protection_of(segment), MAP_PRIVATE, copy.get(), offset);
    if (pages == MAP_FAILED) return;
    ::mremap(pages, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, base + begin);
  }
}

}  // namespace ckpt::tracker
