#include "core/base/file.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <thread>

#include "core/base/error.h"
#include "core/base/scope_exit.h"

namespace ckpt {
namespace {

struct stat examined(auto call, auto file) {
  struct stat status {};
  call(file, &status);
  return status;
}

// One thread takes about a tenth of a second to free each GiB of tmpfs.
void unlink_big_files_in(const Path& path) noexcept {
  constexpr off_t kBigBytes = 64 << 20;
  constexpr std::size_t kThreadsMax = 16;
  const UniqueFd directory = try_open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
  if (!directory) return;
  std::vector<std::string> names = list_directory(path);
  std::erase_if(names, [&](const std::string& name) {
    struct stat status {};
    return ::fstatat(directory.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0 ||
           status.st_size < kBigBytes;
  });
  std::atomic<std::size_t> next = 0;
  const auto unlink_some = [&] {
    for (std::size_t i = next++; i < names.size(); i = next++)
      ::unlinkat(directory.get(), names[i].c_str(), 0);
  };
  try {
    std::vector<std::jthread> threads(std::min(names.size(), kThreadsMax));
    for (std::jthread& thread : threads) thread = std::jthread(unlink_some);
  } catch (const std::system_error&) {
    unlink_some();
  }
}

}  // namespace

UniqueFd::~UniqueFd() {
  if (fd_ < 0) return;
  const int saved = errno;
  ::close(fd_);
  errno = saved;
}

UniqueFd try_open(const Path& path, int flags) {
  return UniqueFd(::open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY, 0600));
}

UniqueFd open_file(const Path& path, int flags) {
  UniqueFd fd = try_open(path, flags);
  if (!fd) throw os_error("open " + path.string(), errno);
  return fd;
}

UniqueFd try_open_without_links(const Path& path, int flags) {
  open_how how{.flags = static_cast<std::uint64_t>(flags | O_CLOEXEC),
               .mode = (flags & O_CREAT) != 0 ? 0600U : 0U,
               .resolve = RESOLVE_NO_SYMLINKS};
  return UniqueFd(
      static_cast<int>(::syscall(SYS_openat2, AT_FDCWD, path.c_str(), &how, sizeof how)));
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw os_error("create a pipe", errno);
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

Path path_through(int fd) { return "/proc/self/fd/" + std::to_string(fd); }

struct stat stat_of(int fd) {
  return examined(::fstat, fd);
}
struct stat stat_of(const Path& path) {
  return examined(::stat, path.c_str());
}
struct stat lstat_of(const Path& path) {
  return examined(::lstat, path.c_str());
}

bool is_same_file(const Path& one, const Path& other) {
  std::error_code missing;
  return std::filesystem::equivalent(one, other, missing);
}

Path link_target(const Path& link) {
  std::error_code missing;
  return std::filesystem::read_symlink(link, missing);
}

struct stat stat_of(int fd, const std::string& what) {
  struct stat status {};
  if (::fstat(fd, &status) != 0) throw os_error("examine " + what, errno);
  return status;
}

std::uint64_t file_size(int fd, const std::string& what) { return stat_of(fd, what).st_size; }

void write_all(int fd, Bytes bytes, const std::string& what) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw os_error("write " + what, errno);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

std::size_t read_up_to(int fd, MutableBytes into, const std::string& what) {
  std::size_t filled = 0;
  while (filled < into.size()) {
    const ssize_t count = ::read(fd, into.data() + filled, into.size() - filled);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw os_error("read " + what, errno);
    if (count == 0) break;
    filled += static_cast<std::size_t>(count);
  }
  return filled;
}

std::string read_up_to(int fd, std::size_t bytes_max, const std::string& what) {
  std::string text(bytes_max, '\0');
  text.resize(read_up_to(fd, std::as_writable_bytes(std::span(text)), what));
  return text;
}

std::size_t read_at(int fd, std::uint64_t offset, MutableBytes into, const std::string& what) {
  std::size_t done = 0;
  while (done < into.size()) {
    const ssize_t count =
        ::pread(fd, into.data() + done, into.size() - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) throw os_error("read " + what, errno);
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  return done;
}

void write_at(int fd, std::uint64_t offset, Bytes bytes, const std::string& what) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        ::pwrite(fd, bytes.data() + done, bytes.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) throw os_error("write " + what, errno);
    if (count > 0) done += static_cast<std::size_t>(count);
  }
}

void sync_file(int fd, const std::string& what) {
  if (::fsync(fd) != 0) throw os_error("sync " + what, errno);
}

std::optional<std::string> read_text(const Path& path) {
  const UniqueFd fd = try_open(path, O_RDONLY);
  if (!fd) return std::nullopt;
  std::string text;
  std::array<char, 16 * kKiB> block;
  for (;;) {
    const ssize_t count = ::read(fd.get(), block.data(), block.size());
    if (count == 0) return text;
    if (count > 0) text.append(block.data(), static_cast<std::size_t>(count));
    if (count < 0 && errno != EINTR) return std::nullopt;
  }
}

std::vector<std::string> lines_of(const Path& path, std::string_view separators) {
  const std::string text = read_text(path).value_or("");
  const std::vector<std::string_view> lines = split(text, separators);
  return {lines.begin(), lines.end()};
}

std::optional<std::uint64_t> number_in(const Path& path) {
  return leading_number(read_text(path).value_or(""));
}

void replace_text(const Path& path, std::string_view text, bool durably, mode_t mode) {
  const Path fresh = path.string() + ".new";
  ScopeExit discard([&] { ::unlink(fresh.c_str()); });
  ::unlink(fresh.c_str());
  const UniqueFd fd = open_file(fresh, O_WRONLY | O_CREAT | O_EXCL);
  ::fchmod(fd.get(), mode);
  write_all(fd.get(), text_bytes(text), fresh);
  if (durably) sync_file(fd.get(), fresh);
  if (::rename(fresh.c_str(), path.c_str()) != 0) throw os_error("replace " + path.string(), errno);
  discard.dismiss();
  if (durably) sync_directory(path.parent_path());
}

void sync_directory(const Path& path) {
  sync_file(open_file(path, O_RDONLY | O_DIRECTORY).get(), path);
}

std::vector<std::string> list_directory(const Path& path) {
  std::error_code ignored;
  return list_directory(path, ignored);
}

std::vector<std::string> list_directory(const Path& path, std::error_code& error) {
  std::vector<std::string> names;
  for (std::filesystem::directory_iterator it(path, error), end; !error && it != end;
       it.increment(error)) {
    names.push_back(it->path().filename());
  }
  std::sort(names.begin(), names.end());
  return names;
}

void make_private_directory(const Path& path) {
  std::error_code reported_by_mkdir;
  std::filesystem::create_directories(path.parent_path(), reported_by_mkdir);
  if (::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) {
    throw os_error("create " + path.string(), errno);
  }
}

// A new directory's name is durable only once its parent is synced.
void make_directories_durably(const Path& path) {
  if (::access(path.c_str(), F_OK) == 0) return;
  make_directories_durably(path.parent_path());
  make_private_directory(path);
  sync_directory(path.parent_path());
}

UniqueFd open_or_make_directory(const Path& path, uid_t owner) {
  UniqueFd fd = try_open_without_links(path, O_RDONLY | O_DIRECTORY);
  if (!fd && errno == ENOENT) {
    const UniqueFd parent = open_or_make_directory(path.parent_path(), owner);
    const bool made = ::mkdirat(parent.get(), path.filename().c_str(), 0700) == 0;
    if (made || errno == EEXIST) fd = try_open_without_links(path, O_RDONLY | O_DIRECTORY);
    if (made && ::fchown(fd.get(), owner, static_cast<gid_t>(-1)) != 0) fd.reset();
  }
  if (!fd) throw os_error("open the directory " + path.string(), errno);
  return fd;
}

void remove_tree(const Path& path, std::string_view last) noexcept {
  unlink_big_files_in(path);
  std::error_code ignored;
  if (!last.empty() && !std::filesystem::is_symlink(path, ignored)) {
    for (const std::string& name : list_directory(path)) {
      if (name != last) std::filesystem::remove_all(path / name, ignored);
    }
  }
  std::filesystem::remove_all(path, ignored);
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  std::size_t start = text.find_first_not_of(separators);
  while (start != std::string_view::npos) {
    // find_first_of() makes a call for each character, and a job's memory map has many.
    const std::size_t end = separators.size() == 1 ? text.find(separators[0], start)
                                                   : text.find_first_of(separators, start);
    parts.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return parts;
}

bool is_made_of(std::string_view text, std::string_view punctuation) {
  return std::ranges::all_of(text, [&](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           punctuation.find(c) != std::string_view::npos;
  });
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return std::string(trimmed(value != nullptr ? value : ""));
}

std::optional<std::uint64_t> leading_number(std::string_view text, int base) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  std::uint64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value, base).ec != std::errc()) {
    return std::nullopt;
  }
  return value;
}

}  // namespace ckpt
