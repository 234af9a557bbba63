// The kernels' own source, on an emulated GPU, against the CPU's codec and the xxHash library.

#include "core/codec/cascade/cascade.h"
#include "core/codec/gpu/decode_kernel.h"
#include "core/codec/gpu/encode_kernel.h"
#include "core/codec/gpu/hash_kernel.h"
#include "core/codec/gpu/plan_kernel.h"
#include "tests/core/codec/gpu/emulator.h"
#include "tests/support/data.h"

namespace ckpt::gpu {
namespace {

// Memory at an address that, like a payload's in a slot, is no multiple of a PCIe packet.
class Buffer {
 public:
  explicit Buffer(Bytes content, std::size_t size = 0)
      : memory_(Mapping::anonymous(64 + std::max(size, content.size()))),
        bytes_(memory_.bytes().subspan(64, std::max(size, content.size()))) {
    std::ranges::fill(bytes_, std::byte{0xee});
    std::ranges::copy(content, bytes_.begin());
  }

  std::uint64_t address() const { return reinterpret_cast<std::uint64_t>(bytes_.data()); }
  Region region(bool writable) const { return {address(), bytes_.size(), writable}; }
  Data first(std::size_t count) const { return {bytes_.data(), bytes_.data() + count}; }
  Bytes bytes() const { return bytes_; }

 private:
  Mapping memory_;
  MutableBytes bytes_;
};

template <typename Shared, typename Body>
void run(Kernel kernel, const std::vector<Region>& regions, Body body) {
  emulate(launch_of(kernel, 1), regions, sizeof(Shared),
          [&](void* shared) { body(*static_cast<Shared*>(shared)); });
}

Data gpu_encode(const Data& plain, bool compress = true) {
  const Buffer chunk(plain);
  const Buffer payload({}, kChunkBytes + sizeof(Plan));
  const Transfer transfer{chunk.address(), payload.address()};
  const std::vector regions = {chunk.region(false), payload.region(true)};
  if (compress)
    run<tile::PlanShared>(Kernel::kPlan, regions,
                          [&](auto& shared) { tile::plan(transfer, shared); });
  run<tile::EncodeShared>(Kernel::kEncode, regions,
                          [&](auto& shared) { tile::encode(transfer, compress, shared); });
  return payload.first(load<Plan>(payload.bytes().subspan(kChunkBytes)).payload_bytes);
}

Data gpu_decode(const Data& encoded) {
  const Buffer chunk({}, kChunkBytes);
  const Buffer payload(encoded);
  const Transfer transfer{chunk.address(), payload.address(),
                          static_cast<std::uint32_t>(encoded.size())};
  run<tile::DecodeShared>(Kernel::kDecode, {chunk.region(true), payload.region(false)},
                          [&](auto& shared) { tile::decode(transfer, shared); });
  return chunk.first(kChunkBytes);
}

// Every kind of content, in stretches that end within tiles.
Data mixture() {
  Data plain;
  for (unsigned i = 0; plain.size() < kChunkBytes; ++i) {
    const Data more = synthetic(static_cast<Content>(i % 7), 70'000 + 4000 * i, i);
    plain.insert(plain.end(), more.begin(), more.end());
  }
  plain.resize(kChunkBytes);
  return plain;
}

TEST(Kernels, HashAsTheLibraryDoesAndTellZeros) {
  Data last_bit(kChunkBytes);
  last_bit.back() = std::byte{0x80};
  for (const Data& plain : {mixture(), Data(kChunkBytes), last_bit}) {
    const Buffer chunk(plain);
    const Buffer table(bytes_of(chunk.address()));
    const Buffer digest({}, sizeof(Digest));
    run<xxh3::Shared>(Kernel::kHash,
                      {chunk.region(false), table.region(false), digest.region(true)},
                      [&](auto& shared) {
                        xxh3::hash({table.address(), digest.address(), 1}, shared);
                      });
    const Hash expected = hash_of(plain);
    EXPECT_EQ(load<Digest>(digest.bytes()),
              (Digest{expected.low, expected.high, is_zero(plain) ? 1U : 0U}));
  }
}

TEST(Kernels, EncodeToTheSameBytesAsTheCpuAndDecodeThem) {
  const Data plain = mixture();
  Data expected(kChunkBytes);
  expected.resize(cascade::encode(plain, expected).value());
  EXPECT_TRUE(gpu_encode(plain) == expected);
  EXPECT_TRUE(gpu_decode(expected) == plain);
}

TEST(Kernels, LeaveRawWhatDoesNotShrinkOrIsNotToBeCompressed) {
  const Data noise = synthetic(Content::kNoise, kChunkBytes);
  EXPECT_TRUE(gpu_encode(noise) == noise);
  EXPECT_TRUE(gpu_encode(mixture(), false) == mixture());
  EXPECT_TRUE(gpu_decode(noise) == noise);
}

// The emulator aborts at any access outside the payload, the chunk and shared memory.
TEST(Kernels, DecodeDamageWithinTheirOwnMemory) {
  const Data plain = mixture();
  Data payload(kChunkBytes);
  payload.resize(cascade::encode(plain, payload).value());
  const Data noise = synthetic(Content::kNoise, payload.size());
  std::copy(noise.begin() + 128, noise.end(), payload.begin() + 128);
  EXPECT_FALSE(gpu_decode(payload) == plain);
  EXPECT_FALSE(gpu_decode(noise) == plain);
  EXPECT_TRUE(is_zero(gpu_decode(Data(100, std::byte{1}))));
}

}  // namespace
}  // namespace ckpt::gpu
