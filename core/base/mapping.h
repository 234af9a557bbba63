#pragma once

#include <utility>

#include "core/base/bytes.h"

namespace ckpt {

/// Owns a page-aligned range of memory. Children do not inherit it, so direct I/O into it is safe
/// while other programs are started.
class Mapping {
 public:
  /// Zeroed private memory, on huge pages where the kernel has them. Costs nothing until touched.
  static Mapping anonymous(std::size_t size);
  /// The first `size` bytes of `fd`, shared and writable.
  static Mapping shared(int fd, std::size_t size);
  static Mapping read_only(int fd, std::size_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  MutableBytes bytes() const { return bytes_; }

 private:
  Mapping(std::size_t size, int protection, int flags, int fd);

  MutableBytes bytes_;
};

}  // namespace ckpt
