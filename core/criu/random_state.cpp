#include "core/criu/random_state.h"

#include <emmintrin.h>

#include <array>

#include "core/os/memory_reader.h"
#include "core/os/remote_memory.h"

namespace ckpt {
namespace {

// What rand_drbg_st of OpenSSL 1.1.1 and prov_drbg_st of OpenSSL 3 have in common. Each copy of
// the library has a generator for its seeds, and two for each thread.
struct Generator {
  // One of these is the PID under which it last ran: the first in 1.1.1, and the other in 3.
  static constexpr std::array<std::size_t, 2> kPidAt = {0, 4};
  static constexpr std::uint64_t kNoLimit = INT32_MAX;

  std::array<std::int32_t, 6> before{};
  std::uint64_t strength = 0;
  std::uint64_t max_request = 0;
  std::uint64_t min_entropylen = 0;
  std::uint64_t max_entropylen = 0;
  std::uint64_t min_noncelen = 0;
  std::uint64_t max_noncelen = 0;
  std::uint64_t max_perslen = 0;
  std::uint64_t max_adinlen = 0;

  bool is_plausible() const {
    return (strength == 128 || strength == 192 || strength == 256) && max_request == 64 * kKiB &&
           min_entropylen == strength / 8 && max_entropylen == kNoLimit &&
           max_noncelen == kNoLimit && max_perslen == kNoLimit && max_adinlen == kNoLimit;
  }
};

constexpr std::size_t kLastLimitAt = offsetof(Generator, max_adinlen);

// All of a job's memory passes this, and little gets further.
bool has_limit(Bytes page) {
  const __m128i limit = _mm_set1_epi32(Generator::kNoLimit);
  const auto matches = [&](std::size_t at) {
    return _mm_cmpeq_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(&page[at])), limit);
  };
  __m128i found = _mm_setzero_si128();
  for (std::size_t at = 0; at < page.size(); at += 64) {
    found = _mm_or_si128(found, _mm_or_si128(_mm_or_si128(matches(at), matches(at + 16)),
                                             _mm_or_si128(matches(at + 32), matches(at + 48))));
  }
  return _mm_movemask_epi8(found) != 0;
}

// A generator that has another PID takes new seeds already.
void forget_pid(const MemoryReader& memory, pid_t inner, pid_t pid, std::uint64_t place) {
  Generator generator;
  if (!memory.read(place, std::as_writable_bytes(std::span(&generator, 1))) ||
      !generator.is_plausible())
    return;
  for (const std::size_t at : Generator::kPidAt) {
    if (generator.before[at] != inner) continue;
    return write_remote(pid, place + at * sizeof inner, bytes_of(pid_t{0}));
  }
}

// BoringSSL, AWS-LC and s2n each keep a flag in a page that a fork wipes. An area with more in it
// holds data that the job only keeps from its children, and still needs.
void clear_flags(const MemoryReader& memory, pid_t pid, AddressRange area) {
  constexpr std::uint64_t kFlagPagesMax = 4;  // the kernel joins those that touch
  if (area.bytes() > kFlagPagesMax * kPageBytes) return;
  std::vector<std::uint64_t> flags;
  for (std::uint64_t at = area.begin; at < area.end; at += kPageBytes) {
    std::array<std::byte, kPageBytes> page{};
    if (!memory.read(at, page) || !is_zero(Bytes(page).subspan(sizeof(std::uint64_t)))) return;
    if (!is_zero(page)) flags.push_back(at);
  }
  for (const std::uint64_t at : flags) write_remote(pid, at, bytes_of(std::uint64_t{0}));
}

}  // namespace

void RandomState::search(std::uint64_t address, Bytes pages) {
  for (std::size_t page = 0; page + kPageBytes <= pages.size(); page += kPageBytes) {
    if (!has_limit(pages.subspan(page, kPageBytes))) continue;
    for (std::size_t at = page; at < page + kPageBytes; at += sizeof(std::uint64_t)) {
      if (load<std::uint64_t>(pages.subspan(at)) != Generator::kNoLimit) continue;
      // One that starts before these pages is judged later.
      if (at >= kLastLimitAt && !load<Generator>(pages.subspan(at - kLastLimitAt)).is_plausible())
        continue;
      const std::lock_guard lock(mutex_);
      places_.insert(address + at - kLastLimitAt);
    }
  }
}

void RandomState::renew(const MemoryPlan& plan, const PidMap& pids) const {
  for (const auto& [inner, pid] : pids) {
    const MemoryReader memory(pid);
    for (const std::uint64_t place : places_) forget_pid(memory, inner, pid, place);
    if (!plan.wiped_on_fork.contains(inner)) continue;
    for (const AddressRange& area : plan.wiped_on_fork.at(inner)) clear_flags(memory, pid, area);
  }
}

}  // namespace ckpt
