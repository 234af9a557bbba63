#include "core/codec/planes.h"

// Highway compiles this file once per instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/codec/planes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/nanobenchmark.h>

HWY_BEFORE_NAMESPACE();
namespace ckpt::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Both functions move whole vectors of `d` from element `first` on, and return where they stopped.
template <typename D>
std::size_t split_vectors(D d, bool rotated, const std::byte* plain, std::byte* const* planes,
                          std::size_t first, std::size_t count) {
  using Element = hn::TFromD<D>;
  const hn::Rebind<std::uint8_t, D> narrow;
  std::array<std::uint8_t*, sizeof(Element)> out{};
  for (std::size_t k = 0; k < out.size(); ++k) out[k] = reinterpret_cast<std::uint8_t*>(planes[k]);
  for (; first + hn::Lanes(d) <= count; first += hn::Lanes(d)) {
    auto v = hn::LoadU(d, reinterpret_cast<const Element*>(plain) + first);
    if (rotated) v = hn::Or(hn::ShiftLeft<1>(v), hn::ShiftRight<8 * sizeof(Element) - 1>(v));
    for (std::uint8_t* plane : out) {
      hn::StoreU(hn::TruncateTo(narrow, v), narrow, plane + first);
      v = hn::ShiftRight<8>(v);
    }
  }
  return first;
}

template <typename D>
std::size_t join_vectors(D d, bool rotated, const std::byte* const* planes, std::byte* plain,
                         std::size_t first, std::size_t count) {
  using Element = hn::TFromD<D>;
  const hn::Rebind<std::uint8_t, D> narrow;
  std::array<const std::uint8_t*, sizeof(Element)> top_first{};
  for (std::size_t k = 0; k < top_first.size(); ++k) {
    top_first[k] = reinterpret_cast<const std::uint8_t*>(planes[top_first.size() - 1 - k]);
  }
  for (; first + hn::Lanes(d) <= count; first += hn::Lanes(d)) {
    auto v = hn::Zero(d);
    for (const std::uint8_t* plane : top_first) {
      v = hn::Or(hn::ShiftLeft<8>(v), hn::PromoteTo(d, hn::LoadU(narrow, plane + first)));
    }
    if (rotated) v = hn::Or(hn::ShiftRight<1>(v), hn::ShiftLeft<8 * sizeof(Element) - 1>(v));
    hn::StoreU(v, d, reinterpret_cast<Element*>(plain) + first);
  }
  return first;
}

template <typename Element>
void split_as(bool rotated, Bytes plain, std::byte* const* planes) {
  const std::size_t count = plain.size() / sizeof(Element);
  const std::size_t done =
      split_vectors(hn::ScalableTag<Element>(), rotated, plain.data(), planes, 0, count);
  split_vectors(hn::CappedTag<Element, 1>(), rotated, plain.data(), planes, done, count);
}

template <typename Element>
void join_as(bool rotated, const std::byte* const* planes, MutableBytes plain) {
  const std::size_t count = plain.size() / sizeof(Element);
  const std::size_t done =
      join_vectors(hn::ScalableTag<Element>(), rotated, planes, plain.data(), 0, count);
  join_vectors(hn::CappedTag<Element, 1>(), rotated, planes, plain.data(), done, count);
}

void split_wide(Layout layout, Bytes plain, std::byte* const* planes) {
  if (layout.width == 2) split_as<std::uint16_t>(layout.rotated, plain, planes);
  if (layout.width == 4) split_as<std::uint32_t>(layout.rotated, plain, planes);
}

void join_wide(Layout layout, const std::byte* const* planes, MutableBytes plain) {
  if (layout.width == 2) join_as<std::uint16_t>(layout.rotated, planes, plain);
  if (layout.width == 4) join_as<std::uint32_t>(layout.rotated, planes, plain);
}

}  // namespace ckpt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
// As it is loaded, Highway 1.0 measures the clock for benchmarks that ckpt never runs. That takes
// 4 ms of every start, and so of each of CRIU's calls to ckpt. The loader prefers this definition.
[[gnu::weak]] std::uint64_t hwy::platform::TimerResolution() { return 1; }

namespace ckpt {

HWY_EXPORT(split_wide);
HWY_EXPORT(join_wide);

void split_planes(Layout layout, Bytes plain,
                  const std::array<std::byte*, Layout::kWidthMax>& planes) {
  if (layout.width == 1) {
    std::memcpy(planes[0], plain.data(), plain.size());
  } else {
    HWY_DYNAMIC_DISPATCH(split_wide)(layout, plain, planes.data());
  }
}

void join_planes(Layout layout, const std::array<const std::byte*, Layout::kWidthMax>& planes,
                 MutableBytes plain) {
  if (layout.width > 1) {
    HWY_DYNAMIC_DISPATCH(join_wide)(layout, planes.data(), plain);
  } else if (planes[0] != plain.data()) {
    std::memcpy(plain.data(), planes[0], plain.size());
  }
}

}  // namespace ckpt
#endif
