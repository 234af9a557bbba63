#pragma once

#include <unistd.h>

#include <utility>

namespace ckpt::tracker {

/// One of the tracker's own. A child of fork does not keep it, since it could pin GPU memory for
/// good, or hide the end of a partner.
class Descriptor {
 public:
  /// Takes -1 too.
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() { close(); }

  /// For such a child.
  static void close_all();

  int get() const { return fd_; }
  void close();

 private:
  int fd_;
};

}  // namespace ckpt::tracker
