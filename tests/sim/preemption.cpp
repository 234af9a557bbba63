#include "tests/sim/preemption.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/gpu/kernel_module.h"
#include "tests/sim/sim_gpu.h"

namespace sim::preemption {
namespace {

using Word = std::uint32_t;
using namespace ckpt::kernel_module;

// The addresses, handles and orders are those of driver 580 on an H200.
constexpr std::uintptr_t kBufferAddress = 0x2'0080'0000;
constexpr std::size_t kBufferBytes = 56U << 20U;
constexpr std::size_t kTrapSetupAt = 0x102e0 / sizeof(Word);
constexpr std::size_t kCopyAt = 0x444c / sizeof(Word);
constexpr Handle kSubdevice = 0x5c000003;
constexpr Handle kGroup = 0x5c000015;
constexpr std::array<Word, 14> kTrapSetup = {0x2002297e, 0x7f86, 0x3754700,  0x200426c0, 2,
                                             0x460fff0,  0x29,   0,          0x20032d00, 0,
                                             1,          1,      0x20012144, 0x424684};

struct SetMode {
  static constexpr Word kCommand = 0x20801210;
  std::array<Word, 8> words = {1, kGroup, 0, 2};
};
struct SetTimeslice {
  static constexpr Word kCommand = 0xa06c0103;
  std::array<Word, 2> words = {0x800};
};

Word* buffer = nullptr;
Handle client = 0xc1d0001e;

std::filesystem::path handler_file() {
  return directory() / ("trap-handler-" + identity_of("self"));
}

void make_channels(int control_device) {
  const std::filesystem::path path = directory() / identity_of("self") / "dev/nvidiactl";
  std::filesystem::create_directories(path.parent_path());
  const int fd = ::open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  if (::ftruncate(fd, kBufferBytes) != 0) std::abort();
  buffer = static_cast<Word*>(::mmap(std::bit_cast<void*>(kBufferAddress), kBufferBytes,
                                     PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0));
  ::close(fd);
  ++client;
  Allocation group{client, kSubdevice - 1, kGroup, Class::kChannelGroup};
  Allocation channel{client, kGroup, kGroup + 7, std::bit_cast<Class>(0xc86f)};
  for (Allocation* object : {&group, &channel}) ::ioctl(control_device, kAllocate, object);
}

}  // namespace

void make_context(int control_device) {
  if (!has("preemption")) return;
  make_channels(control_device);
  SetMode mode;
  control(control_device, client, kSubdevice, mode);
  if (!has("unknown-orders")) std::ranges::copy(kTrapSetup, buffer + kTrapSetupAt);
  std::ofstream(handler_file()).put('\n');
  SetTimeslice timeslice;
  control(control_device, client, kGroup, timeslice);
  std::fill_n(buffer, 2 * kTrapSetupAt, 1);
}

void checkpoint() {
  if (buffer == nullptr) return;
  ::munmap(buffer, kBufferBytes);
  for (const char* name : {"trap-handler-", "preemption-mode-"})
    std::filesystem::remove(directory() / (name + identity_of("self")));
}

void restore(int control_device) {
  if (buffer != nullptr) make_channels(control_device);
}

std::span<const Word> queue_copy(std::uint64_t to, std::span<const char> bytes) {
  if (buffer == nullptr || bytes.size() != 64) return {};
  const std::array<Word, 9> start = {0x20022062,
                                     static_cast<Word>(to >> 32U),
                                     static_cast<Word>(to),
                                     0x20022060,
                                     0x40,
                                     1,
                                     0x2001206c,
                                     0x41,
                                     0x6010206d};
  std::memcpy(std::ranges::copy(start, buffer + kCopyAt).out, bytes.data(), bytes.size());
  return {buffer + kCopyAt, start.size() + bytes.size() / sizeof(Word)};
}

bool carry_out(std::span<const Word> orders) {
  if (orders.empty() || orders[0] != kTrapSetup[0] || has("orders-read-early")) return true;
  const std::span setup(kTrapSetup);
  if (std::ranges::equal(orders.first(3), setup.first(3)) &&
      std::ranges::equal(orders.subspan(3, 6), setup.last(6)))
    std::ofstream(handler_file()).put('\n');
  return false;
}

}  // namespace sim::preemption
