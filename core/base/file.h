#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/bytes.h"

namespace ckpt {

using Path = std::filesystem::path;

/// Owns a file descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  /// For another owner that has taken it over.
  void release() { fd_ = -1; }
  void reset() { *this = UniqueFd(); }

 private:
  int fd_ = -1;
};

/// Opens close-on-exec; a file it creates is owner-only. Empty, with errno set, on failure.
UniqueFd try_open(const Path& path, int flags);
/// As try_open, but throws.
UniqueFd open_file(const Path& path, int flags);

/// As try_open, but no part of `path` may be a symbolic link. Root opens with this whatever lies
/// where another user can write.
UniqueFd try_open_without_links(const Path& path, int flags);

struct Pipe {
  UniqueFd read_end;
  UniqueFd write_end;
};
Pipe make_pipe();

/// A path by which this process reaches what `fd` has open, whatever has become of its name.
Path path_through(int fd);

/// As fstat(2), stat(2) and lstat(2). On failure the result is all zeros, and so of no type.
struct stat stat_of(int fd);
struct stat stat_of(const Path& path);
struct stat lstat_of(const Path& path);
/// What tells one file from all others.
using Inode = std::pair<dev_t, ino_t>;
inline Inode inode_of(const struct stat& status) { return {status.st_dev, status.st_ino}; }
/// False if either cannot be examined.
bool is_same_file(const Path& one, const Path& other);
/// Empty unless `link` is one, and can be read.
Path link_target(const Path& link);

/// The functions below name `what` in their errors, and go on after short transfers and EINTR.
struct stat stat_of(int fd, const std::string& what);
std::uint64_t file_size(int fd, const std::string& what);
void write_all(int fd, Bytes bytes, const std::string& what);
/// Fills `into`, and returns less than its size only at the end of the file.
std::size_t read_up_to(int fd, MutableBytes into, const std::string& what);
/// Like read_up_to, for the next `bytes_max` as text.
std::string read_up_to(int fd, std::size_t bytes_max, const std::string& what);
/// Like read_up_to, from `offset`.
std::size_t read_at(int fd, std::uint64_t offset, MutableBytes into, const std::string& what);
void write_at(int fd, std::uint64_t offset, Bytes bytes, const std::string& what);
void sync_file(int fd, const std::string& what);

/// A whole small file, or nothing if it cannot be read.
std::optional<std::string> read_text(const Path& path);
/// Its non-empty parts between any of `separators`; none if it cannot be read.
std::vector<std::string> lines_of(const Path& path, std::string_view separators = "\n");
/// The number that it starts with.
std::optional<std::uint64_t> number_in(const Path& path);
/// Replaces `path` so that readers see the old text or the new.
void replace_text(const Path& path, std::string_view text, bool durably = false,
                  mode_t mode = 0600);
void sync_directory(const Path& path);

/// The names in a directory, sorted; none if it cannot be read.
std::vector<std::string> list_directory(const Path& path);
/// The same, and says why some may be missing.
std::vector<std::string> list_directory(const Path& path, std::error_code& error);
/// Creates an owner-only directory if there is none. Missing parents get the usual mode.
void make_private_directory(const Path& path);
/// The same for it and each missing parent, so that a crash keeps them.
void make_directories_durably(const Path& path);
/// Opens a directory as try_open_without_links does. It and its parents are first made if missing,
/// for `owner` alone.
UniqueFd open_or_make_directory(const Path& path, uid_t owner);
/// Removes a file or a tree, as far as it can. The entry of `path` named `last` outlasts the
/// others.
void remove_tree(const Path& path, std::string_view last = {}) noexcept;

/// The non-empty parts of `text` between any of `separators`.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);
/// Whether it has only letters, digits and characters of `punctuation`.
bool is_made_of(std::string_view text, std::string_view punctuation);
/// Without the white space at its ends.
std::string_view trimmed(std::string_view text);
/// A variable of the environment, trimmed; empty if it is not set.
std::string setting(const char* name);
/// The number that `text` starts with, after blanks.
std::optional<std::uint64_t> leading_number(std::string_view text, int base = 10);

}  // namespace ckpt
