#pragma once

#include <sys/stat.h>

#include <functional>

#include "core/resources/files/file_access.h"

// Looking at the paths that --files names. Their owner may change them at any time, so nothing
// here follows a symbolic link.
namespace ckpt {

/// Starts the name of a directory for what a restore has moved aside.
inline constexpr std::string_view kAsidePrefix = ".ckpt-aside-";
/// Starts the name of a file that a restore has yet to finish.
inline constexpr std::string_view kDraftPrefix = ".ckpt-new-";
/// That of a directory until a restore has filled it. A restore that finds one finishes it.
inline constexpr mode_t kUnfinishedMode = S_ISVTX | 0700;
/// So many files are open at once.
inline constexpr std::size_t kFilesPerBatch = 128;

struct FoundFile {
  std::string path;
  struct stat status {};
  std::string target;  ///< Of a symbolic link.
  Attributes attributes;
};

/// Calls `visit` for `top`, if it exists, and for what is in each directory for which that returns
/// true. Leaves out sockets, devices, drafts, and what has been moved aside.
void walk_tree(const Path& top, const std::function<bool(const FoundFile&)>& visit);

struct FileRange {
  std::uint64_t offset = 0;
  std::uint32_t length = 0;
};

/// The first `size` bytes of a file, cut at multiples of kChunkBytesMax. With `skip_holes`, which
/// moves the descriptor's position, only those that take space.
std::vector<FileRange> ranges_of(int fd, std::uint64_t size, bool skip_holes);

/// Opens it for reading, and leaves its times alone. Throws if its name is another file's by now.
UniqueFd open_found(const FoundFile& file);

}  // namespace ckpt
