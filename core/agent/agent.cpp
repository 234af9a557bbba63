// The library that ckpt loads into a job. It stands between the CUDA driver and libc, and takes
// over the driver's copies to and from its checkpoint image. Everything else passes through.
// It uses nothing but libc: no exceptions, no allocation, no destructors.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>

#include "core/agent/import_patch.h"
#include "core/agent/ram_store.h"
#include "core/agent/ring_client.h"

namespace ckpt::agent {
namespace {

void retire();

}  // namespace

extern "C" {
[[gnu::visibility("default")]] Handover ckpt_handover{
    .protocol = kProtocol, .retire = reinterpret_cast<std::uint64_t>(&retire)};
[[gnu::visibility("default")]] constinit Descriptors ckpt_agent_descriptors;
}

namespace {

constexpr std::size_t kImageBytesMin = kMiB;

constinit ImportPatch patch;
constinit CopyTeam team;
constinit RamStore ram;
constinit RingClient client;
constinit Request armed_by;
constinit pthread_t driver_thread{};
constinit pthread_mutex_t copy_mutex = PTHREAD_MUTEX_INITIALIZER;
constinit std::atomic<Ring*> ring = nullptr;
constinit std::atomic<bool> serving = false;
constinit bool keep_buffer = false;

bool is_armed() { return ckpt_handover.activity == Activity::kArmed; }

std::span<ImageRange> images() {
  return std::span(ckpt_handover.images)
      .first(__atomic_load_n(&ckpt_handover.image_count, __ATOMIC_ACQUIRE));
}

ImageRange* image_holding(const void* pointer) {
  const auto address = reinterpret_cast<std::uint64_t>(pointer);
  for (ImageRange& image : images()) {
    if (address - image.address < image.bytes) return &image;
  }
  return nullptr;
}

bool expects_image() {
  return is_armed() && pthread_equal(pthread_self(), driver_thread) != 0 &&
         images().size() < Handover::kImagesMax &&
         (ring != nullptr ? ring.load()->capturing != 0 : armed_by.capture);
}

void* map_image(std::size_t size) {
  const bool diverted = ring != nullptr;
  void* address = diverted ? ::mmap(nullptr, size, PROT_NONE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                           : ram.map(size, armed_by.helpers / 2 + 1, armed_by.helper_cpus);
  if (address == MAP_FAILED || address == nullptr) return MAP_FAILED;
  const std::size_t count = images().size();
  const ImageRange last = count > 0 ? images().back() : ImageRange();
  ckpt_handover.images[count] = {reinterpret_cast<std::uint64_t>(address), size,
                                 last.stream_offset + last.bytes, diverted ? 1U : 0U};
  ckpt_handover.snapshot_id = armed_by.snapshot_id;
  if (count == 0) ckpt_handover.chunk_count = 0;
  __atomic_store_n(&ckpt_handover.image_count, count + 1, __ATOMIC_RELEASE);
  return address;
}

void* mmap_hook(void* address, std::size_t size, int protection, int flags, int fd, off_t offset) {
  constexpr int kImageFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
  if (address == nullptr && size >= kImageBytesMin && (flags & kImageFlags) == kImageFlags &&
      expects_image()) {
    return map_image(size);
  }
  return ::mmap(address, size, protection, flags, fd, offset);
}

int munmap_hook(void* address, std::size_t size) {
  ImageRange* image = image_holding(address);
  if (image == nullptr || image->address != reinterpret_cast<std::uint64_t>(address)) {
    return ::munmap(address, size);
  }
  const bool in_ram = image->diverted == 0 && is_armed();
  *image = images().back();
  __atomic_store_n(&ckpt_handover.image_count, images().size() - 1, __ATOMIC_RELEASE);
  if (!in_ram) return ::munmap(address, size);
  ram.unmap(static_cast<std::byte*>(address), size, keep_buffer);
  return 0;
}

void copy_diverted(const ImageRange& image, bool capture, std::byte* to, const std::byte* from,
                   std::size_t size) {
  // Another tool is restoring the job. Only ckpt has the bytes, so wait for it.
  while (ring == nullptr) ::usleep(10'000);
  const auto address = reinterpret_cast<std::uint64_t>(capture ? to : from);
  const std::uint64_t offset = image.stream_offset + (address - image.address);
  if (capture) {
    client.put(offset, from, size);
    ckpt_handover.chunk_count = ring.load()->published;
  } else {
    client.get(offset, to, size);
  }
}

void copy_in_ram(bool capture, std::byte* to, const std::byte* from, std::size_t size) {
  if (capture && ram.is_filling(to)) {
    ram.put(team, to, from, size);
  } else {
    team.run({.to = to, .from = from, .size = size, .prefetch_distance = capture ? 0 : size});
  }
}

void* memmove_hook(void* to, const void* from, std::size_t size) {
  const ImageRange* destination = image_holding(to);
  const ImageRange* image = destination != nullptr ? destination : image_holding(from);
  if (image == nullptr || (image->diverted == 0 && !is_armed()))
    return std::memmove(to, from, size);

  const int saved_errno = errno;
  pthread_mutex_lock(&copy_mutex);
  __atomic_store_n(&ckpt_handover.copying, 1, __ATOMIC_SEQ_CST);
  auto* to_bytes = static_cast<std::byte*>(to);
  const auto* from_bytes = static_cast<const std::byte*>(from);
  if (image->diverted != 0) {
    copy_diverted(*image, destination != nullptr, to_bytes, from_bytes, size);
  } else {
    copy_in_ram(destination != nullptr, to_bytes, from_bytes, size);
  }
  __atomic_store_n(&ckpt_handover.copying, 0, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&copy_mutex);
  errno = saved_errno;
  return to;
}

int apply_patch() {
  const std::array<ImportPatch::Hook, 5> hooks = {{
      {"mmap", reinterpret_cast<void*>(&mmap_hook)},
      {"mmap64", reinterpret_cast<void*>(&mmap_hook)},
      {"munmap", reinterpret_cast<void*>(&munmap_hook)},
      {"memcpy", reinterpret_cast<void*>(&memmove_hook)},
      {"memmove", reinterpret_cast<void*>(&memmove_hook)},
  }};
  return patch.apply("libcuda.so", hooks);
}

void close_ring() {
  if (Ring* mapped = ring.exchange(nullptr)) ::munmap(mapped, Ring::kBytes);
  for (const int fd : {ckpt_agent_descriptors.ring, ckpt_agent_descriptors.rescue}) {
    if (fd >= 0) ::close(fd);
  }
  ckpt_agent_descriptors = {};
}

int open_ring(bool capture) {
  // Growing a file past this limit would not just fail, but kill the job with SIGXFSZ.
  rlimit file_size{};
  if (::getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < Ring::kBytes) return EFBIG;

  const int fd = ::memfd_create("ckpt-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  ckpt_agent_descriptors = {fd, ::memfd_create("ckpt-rescue", MFD_CLOEXEC)};
  void* mapped = MAP_FAILED;
  if (fd >= 0 && ckpt_agent_descriptors.rescue >= 0 && ::ftruncate(fd, Ring::kBytes) == 0 &&
      ::fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    mapped = ::mmap(nullptr, Ring::kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  }
  if (mapped == MAP_FAILED) {
    const int error_number = errno;
    close_ring();
    return error_number;
  }
  ::madvise(mapped, Ring::kBytes, MADV_DONTFORK);
  auto* fresh = static_cast<Ring*>(mapped);
  fresh->capturing = capture ? 1 : 0;
  client = RingClient(*fresh, team);
  ring = fresh;
  return 0;
}

int arm(const Request& request) {
  if (is_armed()) return EALREADY;
  if (const int error_number = apply_patch()) return error_number;
  armed_by = request;
  driver_thread = pthread_self();
  ckpt_handover.driver_thread = static_cast<std::uint32_t>(::gettid());
  team.configure(request.helpers, request.helper_cpus);
  if (request.capture) keep_buffer = request.keep_buffer;
  if (request.command == Command::kArmRing) {
    if (const int error_number = open_ring(request.capture)) return error_number;
  }
  ckpt_handover.activity = Activity::kArmed;
  return 0;
}

int disarm() {
  if (ckpt_handover.copying != 0) return EBUSY;
  ram.finish();
  team.stop();
  close_ring();
  ckpt_handover.activity = Activity::kIdle;
  // With no image to guard, the driver runs as if the agent were not there.
  if (images().empty()) patch.undo();
  return 0;
}

int adopt(const Handover& predecessor) {
  if (predecessor.activity != Activity::kRetired) return EBUSY;
  // We may have been retired ourselves, by a release that has since been rolled back.
  if (ckpt_handover.activity == Activity::kRetired) ckpt_handover.image_count = 0;
  ckpt_handover.activity = Activity::kIdle;
  if (predecessor.image_count == 0) return 0;
  ckpt_handover.snapshot_id = predecessor.snapshot_id;
  ckpt_handover.chunk_count = predecessor.chunk_count;
  ckpt_handover.driver_thread = predecessor.driver_thread;
  ckpt_handover.images = predecessor.images;
  ckpt_handover.image_count = predecessor.image_count;
  return apply_patch();
}

void retire() {
  if (is_armed() || ckpt_handover.copying != 0) return;
  ram.free_all();
  patch.undo();
  ckpt_handover.activity = Activity::kRetired;
}

int serve(const Request& request) {
  switch (request.command) {
    case Command::kAdopt: {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): ckpt knows only addresses
      auto& predecessor = *reinterpret_cast<Handover*>(request.predecessor);
      // Within one call, so that the images have a guard whenever ckpt may die.
      reinterpret_cast<void (*)()>(predecessor.retire)();  // NOLINT(performance-no-int-to-ptr)
      return adopt(predecessor);
    }
    case Command::kArmRing:
    case Command::kArmRam:
      return arm(request);
    case Command::kDisarm:
      return disarm();
    case Command::kFreeMemory:
      ram.free_all();
      return 0;
  }
  return EINVAL;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void ckpt_agent_serve(Request* request) {
  // A call whose caller died may still be under way beneath this one.
  if (serving.exchange(true)) {
    request->error_number = EBUSY;
    return;
  }
  const int saved_errno = errno;
  request->error_number = serve(*request);
  ckpt_handover.kept_bytes = ram.kept_bytes();
  errno = saved_errno;
  serving = false;
}

}  // namespace ckpt::agent
