#include "core/resources/saved_files/placement.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <cstdio>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/base/scope_exit.h"

namespace ckpt {
namespace {

UniqueFd try_open_parent(const Path& path) {
  return try_open_without_links(path.parent_path(), O_RDONLY | O_DIRECTORY);
}

void must(int result, const char* action, const Path& path) {
  if (result != 0) throw os_error(fmt::format("{} {}", action, path.string()), errno);
}

// As rename(2), but it replaces nothing.
int move(const Path& from, const Path& to) {
  const UniqueFd source = try_open_parent(from);
  const UniqueFd target = try_open_parent(to);
  if (!source || !target) return -1;
  const Path old_name = from.filename();
  const Path name = to.filename();
  if (::renameat2(source.get(), old_name.c_str(), target.get(), name.c_str(), RENAME_NOREPLACE) ==
      0)
    return 0;
  // NFS lacks the flag.
  if (errno != EINVAL || ::faccessat(target.get(), name.c_str(), F_OK, AT_SYMLINK_NOFOLLOW) == 0)
    return -1;
  return ::renameat(source.get(), old_name.c_str(), target.get(), name.c_str());
}

std::function<void()> removal_of(const Path& path, int flags = 0) {
  return [=] { ::unlinkat(try_open_parent(path).get(), path.filename().c_str(), flags); };
}

timespec time_of(std::uint64_t nanoseconds) {
  const std::chrono::nanoseconds time(static_cast<std::int64_t>(nanoseconds));
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  return {seconds.count(), (time - seconds).count()};
}

void set_times(const SavedFile& file) {
  const std::array times = {time_of(file.accessed), time_of(file.modified)};
  must(::utimensat(try_open_parent(file.path).get(), Path(file.path).filename().c_str(),
                   times.data(), AT_SYMLINK_NOFOLLOW),
       "set the times of", file.path);
}

void put_access_back(const Path& directory, const Access& before) {
  log::if_fails(log::note, [&] {
    set_access(try_open_without_links(directory, O_RDONLY | O_DIRECTORY).get(), before, directory);
  });
}

UniqueFd open_directory(const Path& path) {
  UniqueFd fd = try_open_without_links(path, O_RDONLY | O_DIRECTORY);
  must(fd ? 0 : -1, "open", path);
  return fd;
}

bool is_directory_in_overlay(const Path& path) {
  struct statfs system {};
  const UniqueFd fd = try_open_without_links(path, O_RDONLY | O_DIRECTORY);
  return fd && ::fstatfs(fd.get(), &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC;
}

UniqueFd open_for_rewriting(const FoundFile& file) {
  const UniqueFd found = open_found(file);
  return open_file(path_through(found.get()), O_RDWR | O_NONBLOCK);
}

// Leaves one hole of that size.
void clear(const UniqueFd& fd, std::uint64_t bytes, const Path& path) {
  must(::ftruncate(fd.get(), 0), "write", path);
  must(::ftruncate(fd.get(), static_cast<off_t>(bytes)), "write", path);
}

// With the size and the times of `status`.
void copy_content(const UniqueFd& from, const UniqueFd& to, const struct stat& status,
                  const Path& path) {
  clear(to, status.st_size, path);
  for (const FileRange& range : ranges_of(from.get(), status.st_size, true)) {
    const MutableBytes bytes = scratch_chunk().first(range.length);
    write_at(to.get(), range.offset, bytes.first(read_at(from.get(), range.offset, bytes, path)),
             path);
  }
  ::futimens(to.get(), std::array{status.st_atim, status.st_mtim}.data());
}

}  // namespace

PlacedFiles::~PlacedFiles() {
  for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
}

FileChanges PlacedFiles::keep() {
  undo_.clear();
  return std::move(changes_);
}

UniqueFd PlacedFiles::make_directory(const Path& path, uid_t owner, mode_t mode) {
  if (UniqueFd fd = try_open_without_links(path, O_RDONLY | O_DIRECTORY)) return fd;
  if (errno == ENOENT) undo_.push_back(removal_of(path, AT_REMOVEDIR));
  UniqueFd fd = open_or_make_directory(path, owner);
  must(::fchmod(fd.get(), mode), "set the mode of", path);
  return fd;
}

void PlacedFiles::give_access(const UniqueFd& fd, const SavedFile& file) const {
  set_access(fd.get(), access_of(file, snapshot_.manifest), file.path);
}

// Where the snapshot does not know whose a missing one was, any of the job's users may pass it.
UniqueFd PlacedFiles::parent_of(const Path& path) {
  if (UniqueFd fd = try_open_parent(path)) return fd;
  const Path parent = path.parent_path();
  parent_of(parent);
  UniqueFd fd = make_directory(parent, ::geteuid(), 0711);
  if (const std::optional<Access> access = access_of_directory(snapshot_.manifest, parent))
    set_access(fd.get(), *access, parent);
  return fd;
}

// Each directory on the way is closed to all but the owner of the one that it mirrors.
Path PlacedFiles::aside_for(const Path& path, const Path& base) {
  Path original = base;
  Path aside = base / fmt::format("{}{}", kAsidePrefix, id_);
  // Now, in case ckpt is killed.
  log::note("what is replaced goes to " + aside.string());
  for (const Path& name : path.lexically_relative(base)) {
    struct stat status {};
    must(::lstat(original.c_str(), &status), "examine", original);
    make_directory(aside, status.st_uid, 0700);
    original /= name;
    aside /= name;
  }
  return aside;
}

bool PlacedFiles::try_move_aside(const Path& path, const Path& base) {
  const Path aside = aside_for(path, base);
  if (move(path, aside) != 0) return errno == ENOENT;
  changes_.moved_aside.emplace_back(path, aside);
  undo_.emplace_back([=] {
    if (move(aside, path) != 0)
      log::note(fmt::format("what was {} stays at {}", path.string(), aside.string()));
  });
  return true;
}

void PlacedFiles::move_aside(const Path& path) {
  const Path top = snapshot_.manifest.saved_path_of(path.native());
  if (path != top) {
    if (try_move_aside(path, top)) return;
    if (errno == EXDEV && is_directory_in_overlay(path)) return move_aside_by_entries(path);
  }
  // It may be on another file system than the top.
  if (!try_move_aside(path, path.parent_path()))
    throw os_error(fmt::format("move {} aside", path.string()), errno);
}

// overlayfs renames no directory of a lower layer.
void PlacedFiles::move_aside_by_entries(const Path& directory) {
  const UniqueFd fd = open_directory(directory);
  const Access before = access_of(fd.get(), directory);
  for (const std::string& name : list_directory(path_through(fd.get())))
    move_aside(directory / name);
  const Path name = directory.filename();
  must(::unlinkat(try_open_parent(directory).get(), name.c_str(), AT_REMOVEDIR), "remove",
       directory);
  undo_.emplace_back([=] {
    ::mkdirat(try_open_parent(directory).get(), name.c_str(), 0700);
    put_access_back(directory, before);
  });
}

// SQLite stops writing to a database whose inode has changed. So what goes aside is a copy.
void PlacedFiles::rewrite(const SavedFile& file, const FoundFile& found) {
  const Path path = file.path;
  const Path top = snapshot_.manifest.saved_path_of(file.path);
  const Path aside = aside_for(path, path == top ? path.parent_path() : top);
  const UniqueFd fd = open_for_rewriting(found);
  const UniqueFd copy(::openat(try_open_parent(aside).get(), aside.filename().c_str(),
                               O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!copy) throw os_error("create " + aside.string(), errno);
  ScopeExit discard(removal_of(aside));
  copy_content(fd, copy, found.status, aside);
  const Access access = access_of(found.status, found.attributes);
  set_access(copy.get(), access, aside);
  sync_file(copy.get(), aside);
  FoundFile made{aside};
  must(::fstat(copy.get(), &made.status), "examine", aside);
  discard.dismiss();
  changes_.moved_aside.emplace_back(path, aside);
  undo_.emplace_back([=] {
    try {
      const UniqueFd original = open_for_rewriting(found);
      copy_content(open_found(made), original, found.status, path);
      set_access(original.get(), access, path);
      removal_of(aside)();
    } catch (const Error&) {
      log::note(fmt::format("what was {} stays at {}", path.string(), aside.string()));
    }
  });
  fill(std::array{&file}, {&fd, 1});
  set_access(fd.get(), access, path);
}

void PlacedFiles::fill(std::span<const SavedFile* const> files, std::span<const UniqueFd> open) {
  std::vector<std::pair<std::size_t, const Extent*>> parts;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::uint32_t stream = files[i]->stream;
    clear(open[i], snapshot_.manifest.streams[stream].bytes, files[i]->path);
    for (const Extent& extent : extents_of_stream(snapshot_.chunks.extents, stream))
      parts.emplace_back(i, &extent);
  }
  pipeline_.for_each(parts.size(), [&](std::size_t part) {
    const auto& [i, extent] = parts[part];
    write_at(open[i].get(), extent->offset,
             extent->is_zero() ? zero_chunk().first(extent->length)
                               : pipeline_.read_chunk(*snapshot_.chunks.records, *extent),
             files[i]->path);
  });
}

void PlacedFiles::make_node(const SavedFile& file) {
  const UniqueFd parent = parent_of(file.path);
  const Path name = Path(file.path).filename();
  must(S_ISDIR(file.mode)   ? ::mkdirat(parent.get(), name.c_str(), kUnfinishedMode)
       : S_ISLNK(file.mode) ? ::symlinkat(file.target.c_str(), parent.get(), name.c_str())
                            : ::mkfifoat(parent.get(), name.c_str(), 0600),
       "create", file.path);
  undo_.push_back(removal_of(file.path, S_ISDIR(file.mode) ? AT_REMOVEDIR : 0));
  if (S_ISLNK(file.mode)) {
    must(::fchownat(parent.get(), name.c_str(), file.uid, file.gid, AT_SYMLINK_NOFOLLOW),
         "set the owner of", file.path);
  } else if (S_ISFIFO(file.mode)) {
    give_access(try_open_without_links(file.path, O_RDONLY | O_NONBLOCK), file);
  }
  set_times(file);
}

// Each gets its name only when it is whole. A restore that was killed has left the same drafts.
void PlacedFiles::make_regular_files(std::span<const SavedFile* const> files) {
  const auto draft_of = [this](const SavedFile& file) {
    return Path(file.path).replace_filename(
        fmt::format("{}{}-{}", kDraftPrefix, snapshot_.manifest.id, file.stream));
  };
  std::vector<UniqueFd> drafts;
  for (const SavedFile* file : files) {
    const UniqueFd parent = parent_of(file->path);
    const Path draft = draft_of(*file);
    ::unlinkat(parent.get(), draft.filename().c_str(), 0);
    const int fd = drafts
                       .emplace_back(::openat(parent.get(), draft.filename().c_str(),
                                              O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600))
                       .get();
    if (fd < 0) throw os_error("create " + file->path, errno);
    undo_.push_back(removal_of(draft));
  }
  fill(files, drafts);
  for (std::size_t i = 0; i < files.size(); ++i) {
    give_access(drafts[i], *files[i]);
    drafts[i].reset();
    SavedFile draft = *files[i];
    draft.path = draft_of(draft);
    set_times(draft);
    must(move(draft.path, files[i]->path), "create", files[i]->path);
    undo_.push_back(removal_of(files[i]->path));
  }
}

void PlacedFiles::link(const Path& existing, const Path& path) {
  must(::linkat(try_open_parent(existing).get(), existing.filename().c_str(), parent_of(path).get(),
                path.filename().c_str(), 0),
       "create", path);
  undo_.push_back(removal_of(path));
}

void PlacedFiles::adjust(const SavedFile& directory) {
  const UniqueFd fd = open_directory(directory.path);
  const Access before = access_of(fd.get(), directory.path);
  undo_.emplace_back([before, path = directory.path] { put_access_back(path, before); });
  give_access(fd, directory);
}

void PlacedFiles::place(const FileDifferences& differences, bool replace) {
  const std::vector<SavedFile>& all = snapshot_.manifest.saved_files;
  const std::vector<const SavedFile*>& to_make = differences.to_make;
  if (replace) {
    for (const FoundFile& found : differences.changed) {
      const auto open = std::ranges::find(differences.still_open, found.path, &SavedFile::path);
      open != differences.still_open.end() ? rewrite(**open, found) : move_aside(found.path);
    }
    for (const FoundFile& file : differences.appeared) move_aside(file.path);
    for (const SavedFile* directory : differences.to_adjust) adjust(*directory);
  }

  std::set<const SavedFile*> is_new(to_make.begin(), to_make.end());
  is_new.insert(differences.unfinished.begin(), differences.unfinished.end());
  std::map<std::uint32_t, const SavedFile*> originals;  // by stream, for hard links
  for (const SavedFile& file : all) {
    if (S_ISREG(file.mode) && (!is_new.contains(&file) || differences.still_open.contains(&file)))
      originals.emplace(file.stream, &file);
  }
  std::vector<const SavedFile*> regular;
  std::vector<const SavedFile*> links;
  for (const SavedFile* file : to_make) {
    changes_.restored.push_back(file->path);
    if (differences.still_open.contains(file)) continue;
    if (S_ISREG(file->mode)) {
      (originals.emplace(file->stream, file).second ? regular : links).push_back(file);
    } else {
      make_node(*file);
    }
  }
  for (const auto batch : batches_of(regular, kFilesPerBatch)) make_regular_files(batch);
  for (const SavedFile* file : links) link(originals.at(file->stream)->path, file->path);

  // New directories have been closed to others until now, and making entries has changed times.
  for (auto file = all.rbegin(); file != all.rend(); ++file) {
    const bool was_made = is_new.contains(&*file);
    if (was_made && S_ISDIR(file->mode)) adjust(*file);
    if (S_ISDIR(file->mode) ? was_made || replace : differences.still_open.contains(&*file))
      set_times(*file);
  }
  if (!replace) return;
  for (const SavedFile* file : differences.touched) set_times(*file);
}

}  // namespace ckpt
