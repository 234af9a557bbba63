#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// What C++20's ranges lack. `part` is a function of an element, or a pointer to a member of it.
namespace ckpt {

auto transformed(const auto& range, auto part) {
  std::vector<std::decay_t<decltype(std::invoke(part, *range.begin()))>> parts;
  parts.reserve(range.size());
  for (const auto& element : range) parts.push_back(std::invoke(part, element));
  return parts;
}

std::uint64_t sum_of(const auto& range, auto part) {
  std::uint64_t total = 0;
  for (const auto& element : range) total += std::invoke(part, element);
  return total;
}

/// All of `range` in order, `size` elements at a time. The last batch may have fewer.
auto batches_of(auto&& range, std::size_t size) {
  std::vector<decltype(std::span(range))> batches;
  for (std::span rest(range); !rest.empty(); rest = rest.subspan(batches.back().size()))
    batches.push_back(rest.first(std::min(size, rest.size())));
  return batches;
}

}  // namespace ckpt
