#include "core/tracker/memory/advice.h"

#include <array>
#include <bit>

namespace ckpt::tracker {

bool Advice::report(int attribute, std::span<int> answer) const {
  constexpr int kAccessedBy = 3;
  if (attribute == kAccessedBy) {
    std::uint64_t rest = accessed_by;
    for (int& number : answer) {
      number = rest != 0 ? std::countr_zero(rest) - 1 : Location::kNoNumber;
      rest &= rest - 1;
    }
    return !answer.empty();
  }
  // In the order of the attributes' numbers, from 1.
  const std::array values = {is_read_mostly ? 1 : 0, preferred.number(), 0,
                             prefetched.number(),    preferred.type,     preferred.id,
                             prefetched.type,        prefetched.id};
  if (attribute < 1 || attribute > std::ssize(values) || answer.size() != 1) return false;
  answer[0] = values[attribute - 1];
  return true;
}

AdviceMap::Runs::iterator AdviceMap::start_run_at(std::uint64_t page) {
  return runs_.try_emplace(page, std::prev(runs_.upper_bound(page))->second).first;
}

Advice AdviceMap::common_to(std::uint64_t begin, std::uint64_t end) const {
  auto run = std::prev(runs_.upper_bound(begin / kPageBytes));
  Advice common = run->second;
  for (; run != runs_.end() && run->first * kPageBytes < end; ++run) {
    const Advice& one = run->second;
    common.is_read_mostly = common.is_read_mostly && one.is_read_mostly;
    common.accessed_by &= one.accessed_by;
    if (common.preferred != one.preferred) common.preferred = {};
    if (common.prefetched != one.prefetched) common.prefetched = {};
  }
  return common;
}

}  // namespace ckpt::tracker
