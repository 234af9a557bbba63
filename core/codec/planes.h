#pragma once

#include <array>

#include "core/base/bytes.h"

namespace ckpt {

/// How a run of bytes is cut into planes: plane k holds byte k of every element.
struct Layout {
  static constexpr std::size_t kWidthMax = 4;

  std::uint8_t width = 1;  ///< Bytes per element: 1, 2 or 4.
  /// Each element is first rotated left by one bit, which moves the sign to the bottom and makes
  /// the 8 exponent bits of bf16 and fp32 one byte.
  bool rotated = false;

  bool operator==(const Layout&) const = default;
};

/// Cuts `plain`, a whole number of elements, into `layout.width` planes.
void split_planes(Layout layout, Bytes plain,
                  const std::array<std::byte*, Layout::kWidthMax>& planes);

/// The inverse of split_planes.
void join_planes(Layout layout, const std::array<const std::byte*, Layout::kWidthMax>& planes,
                 MutableBytes plain);

}  // namespace ckpt
