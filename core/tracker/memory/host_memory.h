#pragma once

#include <map>

#include "core/tracker/sharing/shared_file.h"

namespace ckpt::tracker {

/// What cuMemCreate gives on the host. The driver cannot restore its own, and the job's threads use
/// it throughout a pause, so this is a pinned shared file instead. That needs addresses which are
/// not the driver's: a thread gets such a range when it reserves the size of the host memory that
/// it has just created or imported. Not thread-safe.
class HostMemory {
 public:
  struct File {
    Descriptor descriptor;
    Properties properties;
    std::uint64_t bytes;
    unsigned references = 1;  ///< The job's handles, and its ranges.
    bool is_in_use = false;   ///< It has been mapped or shared, and so cannot be replaced.
  };

  struct Range {
    Address address;
    std::uint64_t bytes;
    Handle handle = 0;  ///< What is mapped there.
  };

  static bool is_on_host(const Properties& properties);
  static bool can_make(const Properties& properties, std::uint64_t bytes);

  Failure create(Handle* handle, std::uint64_t bytes, const Properties& properties);
  /// False if `fd` is not from export_to().
  bool import(Handle* handle, int fd);
  static Failure export_to(int* fd, File& file);
  /// Null for any other handle.
  File* find(Handle handle);
  void release(Handle handle);

  /// False if the range is not for this thread's new memory.
  bool reserve(Address* address, std::uint64_t bytes, std::uint64_t alignment);
  /// The thread has gone on to other memory.
  static void expect_no_range();
  /// Null for any other address.
  Range* range_at(Address address);
  void unreserve(const Range& range);
  Failure map(Range& range, Handle handle);
  Failure unmap(Range& range);

 private:
  Handle add(File file);

  std::map<Handle, File> files_;
  std::map<Address, Range> ranges_;
  Handle last_handle_ = Handle{0xc4b8} << 48U;  // clear of those of Allocations
};

}  // namespace ckpt::tracker
