// What the simulated GPU runs in place of the kernels: the CPU's codec, which the unit tests hold
// to the same bytes as the kernels' own source.

#include <sched.h>
#include <xxhash.h>

#include "core/codec/cascade/cascade.h"
#include "core/codec/gpu/kernel_calls.h"
#include "tests/sim/device.h"
#include "tests/sim/sim_gpu.h"

namespace sim {
namespace {

using ckpt::MutableBytes;
using namespace ckpt::gpu;  // NOLINT(google-build-using-namespace)

// Empty, after a fault, if the GPU cannot reach all of it.
MutableBytes memory(Address address, std::size_t bytes, int gpu) {
  const std::span<char> found = device->reach(address, gpu);
  if (found.size() >= bytes) return std::as_writable_bytes(found.first(bytes));
  device->fault = kIllegalAddress;
  return {};
}

void count_traffic(const char* control, std::size_t bytes) {
  std::ofstream(directory() / control, std::ios::app) << bytes << '\n';
}

void hash(const HashCall& call, int gpu) {
  const MutableBytes table = memory(call.chunks, call.count * sizeof(Address), gpu);
  const MutableBytes digests = memory(call.digests, call.count * sizeof(Digest), gpu);
  for (std::size_t i = 0; i < call.count && device->fault == kOk; ++i) {
    const ckpt::Bytes chunk =
        memory(ckpt::load<Address>(table.subspan(i * sizeof(Address))), kChunkBytes, gpu);
    const XXH128_hash_t value = XXH3_128bits(chunk.data(), chunk.size());
    ckpt::store(digests.subspan(i * sizeof(Digest)),
                Digest{value.low64, value.high64, ckpt::is_zero(chunk) ? 1U : 0U});
  }
}

void encode(const Transfer& transfer, bool compress, int gpu) {
  const ckpt::Bytes chunk = memory(transfer.chunk, kChunkBytes, gpu);
  const MutableBytes out = memory(transfer.payload, kChunkBytes + sizeof(Plan), gpu);
  if (device->fault != kOk) return;
  const auto size =
      compress ? ckpt::cascade::encode(chunk, out.first(kChunkBytes - 1)) : std::nullopt;
  if (!size) std::memcpy(out.data(), chunk.data(), kChunkBytes);
  if (has("bad-encoder")) out[1000] ^= std::byte{1};
  const auto bytes = static_cast<std::uint32_t>(size.value_or(kChunkBytes));
  ckpt::store(out.subspan(kChunkBytes + offsetof(Plan, payload_bytes)), bytes);
  count_traffic("encoded", bytes);
}

void decode(const Transfer& transfer, int gpu) {
  const MutableBytes chunk = memory(transfer.chunk, kChunkBytes, gpu);
  const ckpt::Bytes in = memory(transfer.payload, transfer.payload_bytes, gpu);
  if (device->fault != kOk) return;
  if (in.size() == kChunkBytes) {
    std::memcpy(chunk.data(), in.data(), kChunkBytes);
  } else if (!ckpt::cascade::decode(in, chunk)) {
    std::memset(chunk.data(), 0, kChunkBytes);
  }
  if (::unlink((directory() / "bad-decoder").c_str()) == 0) chunk[1000] ^= std::byte{1};
  count_traffic("decoded", in.size());
}

// The kernel of tests/jobs/busy_job.cpp.
void add_one(Address words, std::uint32_t count, int gpu) {
  const MutableBytes bytes = memory(words, std::size_t{count} * 4, gpu);
  for (std::uint32_t& word :
       std::span(reinterpret_cast<std::uint32_t*>(bytes.data()), bytes.size() / 4))
    ++word;
}

// As a collective does, it counts up a word of its own, and then waits for another rank's.
std::vector<Device::Work> meet(Address mine, Address theirs, int gpu) {
  return {
      {[=] { ++device->word_at(mine, gpu); }, {}, true},
      {[] {}, [=] { return device->word_at(theirs, gpu) >= device->word_at(mine, gpu); }, true}};
}

std::string place_of_launch(int gpu) {
  cpu_set_t cpus;
  ::sched_getaffinity(0, sizeof cpus, &cpus);
  std::vector<int> numbers;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus)) numbers.push_back(cpu);
  }
  return std::to_string(device->places[gpu]) + " " + std::to_string(numbers.front()) + " " +
         std::to_string(numbers.back()) + "\n";
}

}  // namespace

std::vector<Device::Work> kernel_twin(std::string_view name, void** arguments, int gpu) {
  const Address first = *static_cast<Address*>(arguments[0]);
  if (name == "meet") return meet(first, *static_cast<Address*>(arguments[1]), gpu);
  if (name == "add_one") {
    return {
        {[=, count = *static_cast<std::uint32_t*>(arguments[1])] { add_one(first, count, gpu); }}};
  }
  if (name == launch_of(Kernel::kHash, 0).name)
    return {{[call = *static_cast<HashCall*>(arguments[0]), gpu] { hash(call, gpu); }}};
  if (name == launch_of(Kernel::kPlan, 0).name) return {};
  return {{[call = *static_cast<CodeCall*>(arguments[0]), name, gpu, place = place_of_launch(gpu)] {
    for (const Transfer& transfer : std::span(call.transfers, call.count)) {
      std::ofstream(directory() / "places", std::ios::app) << place;
      if (name == launch_of(Kernel::kEncode, 0).name) encode(transfer, call.compress != 0, gpu);
      if (name == launch_of(Kernel::kDecode, 0).name) decode(transfer, gpu);
    }
  }}};
}

}  // namespace sim
