#include "core/tracker/memory/survey.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace ckpt::tracker {
namespace {

template <typename Use>
Failure with_digests(const Survey& survey, Gpus& gpus, Use use) {
  const auto count = static_cast<std::uint32_t>(survey.chunks.size());
  if (count == 0) return {};
  const std::size_t table_bytes = count * sizeof(Address);
  PinnedMemory memory;
  CKPT_TRY(memory.open(gpus[survey.gpu_of(0)], table_bytes + count * sizeof(gpu::Digest)));
  for (std::uint32_t i = 0; i < count; ++i)
    store(memory.bytes().subspan(i * sizeof(Address)), survey.address_of(i));

  Queues queues(gpus);
  for (std::uint32_t first = 0, end = 0; first < count; first = end) {
    while (end < count && survey.gpu_of(end) == survey.gpu_of(first)) ++end;
    CKPT_TRY(
        queues.hash(survey.gpu_of(first),
                    {memory.address() + first * sizeof(Address),
                     memory.address() + table_bytes + first * sizeof(gpu::Digest), end - first}));
  }
  CKPT_TRY(queues.wait());
  for (std::uint32_t i = 0; i < count; ++i) {
    CKPT_TRY(
        use(i, load<gpu::Digest>(memory.bytes().subspan(table_bytes + i * sizeof(gpu::Digest)))));
  }
  return {};
}

void find_originals(Survey& survey) {
  const auto content_of = [&](std::uint32_t i) {
    return std::tuple(survey.chunks[i].digest.low, survey.chunks[i].digest.high, survey.gpu_of(i));
  };
  std::vector<std::uint32_t> order(survey.chunks.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::uint32_t i) { return survey.chunks[i].digest.is_zero != 0; });
  std::ranges::sort(order, {}, [&](std::uint32_t i) { return std::pair(content_of(i), i); });
  for (std::size_t k = 1; k < order.size(); ++k) {
    if (content_of(order[k]) == content_of(order[k - 1]))
      survey.chunks[order[k]].original = survey.chunks[order[k - 1]].original;
  }
}

}  // namespace

Failure Survey::take(Allocations& all, Gpus& gpus) {
  *this = {};
  std::vector<Allocations::Movable> found = all.movable();
  const auto is_out_of_reach = [&](const Allocations::Movable& member) {
    return !gpus[member.allocation->properties.gpu].has_kernels();
  };
  for (const Allocations::Movable& member : found) {
    if (member.allocation->claims > 0 && is_out_of_reach(member)) return {kLoanWithoutContext};
  }
  std::erase_if(found, is_out_of_reach);
  for (const Allocations::Movable& member : found)
    add(member, std::vector<gpu::Digest>(member.allocation->bytes / gpu::kChunkBytes));
  CKPT_TRY(with_digests(*this, gpus, [this](std::uint32_t i, const gpu::Digest& digest) {
    chunks[i].digest = digest;
    return Failure();
  }));
  find_originals(*this);
  return {};
}

void Survey::add(const Allocations::Movable& member, std::span<const gpu::Digest> digests) {
  const Properties& properties = member.allocation->properties;
  const auto first = static_cast<std::uint32_t>(chunks.size());
  for (const gpu::Digest& digest : digests) {
    chunks.push_back({digest, static_cast<std::uint32_t>(allocations.size()),
                      static_cast<std::uint32_t>(chunks.size())});
  }
  allocations.push_back({static_cast<std::uint32_t>(properties.gpu), first,
                         static_cast<std::uint32_t>(digests.size()),
                         static_cast<std::uint32_t>(properties.handle_types & kPosixDescriptor)});
  members.push_back(member);
}

std::vector<gpu::Digest> Survey::digests_of(std::size_t allocation) const {
  std::vector<gpu::Digest> digests;
  for (const std::uint32_t chunk : chunks_of(allocation)) digests.push_back(chunks[chunk].digest);
  return digests;
}

Failure Survey::recreate(Allocations& all, Gpus& gpus, std::atomic<std::size_t>& done) const {
  Queues queues(gpus);
  for (std::size_t i = 0; i < members.size(); done = ++i) {
    CKPT_TRY(recreate(i, all, gpus, queues));
  }
  return queues.wait();
}

Failure Survey::recreate(std::size_t allocation, Allocations& all, Gpus& gpus,
                         Queues& queues) const {
  const Allocations::Movable& member = members[allocation];
  const std::uint32_t gpu = allocations[allocation].gpu;
  CKPT_TRY(driver().set_context(gpus[gpu].context));
  CKPT_TRY(all.recreate(*member.allocation));
  // The other chunks may have their bytes already.
  const std::uint32_t end = allocations[allocation].first_chunk + allocations[allocation].chunks;
  for (std::uint32_t at = allocations[allocation].first_chunk; at < end; ++at) {
    if (!is_zero(at)) continue;
    const std::uint32_t first = at;
    while (at + 1 < end && is_zero(at + 1)) ++at;
    CKPT_TRY(
        queues.clear(gpu, address_of(first), std::uint64_t{at + 1 - first} * gpu::kChunkBytes));
  }
  return {};
}

Failure Survey::compare(Gpus& gpus, std::uint32_t& wrong) const {
  return with_digests(*this, gpus, [&](std::uint32_t i, const gpu::Digest& digest) {
    wrong = i;
    return digest == chunks[i].digest ? Failure() : Failure{kWrongBytes, "ckpt_hash"};
  });
}

}  // namespace ckpt::tracker
