#include "core/resources/shared_files/shared_files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "core/os/procfs.h"
#include "core/pipeline/stream_loader.h"
#include "core/resources/files/file_access.h"

namespace ckpt {

namespace {

constexpr std::size_t kWindowBytes = 32 * kMiB;
constexpr unsigned kSlots = 4;

Path backup_name(const Path& name) {
  return fmt::format(".ckpt-replaced-{}", to_hex(hash_of(text_bytes(name.native()))));
}

UniqueFd open_parent(const Namespaces& namespaces, const Path& path, const SharedFile& file) {
  UniqueFd fd;
  namespaces.run([&] { fd = open_or_make_directory(path.parent_path(), file.uid); });
  return fd;
}

// A semaphore is mapped under a temporary name and then linked to its own, in the same directory.
std::map<Inode, std::vector<std::string>> names_beside(const std::vector<HeldFile>& files) {
  std::map<Path, pid_t> directories;
  for (const HeldFile& file : files) {
    if (file.is_shared_memory()) directories.emplace(Path(file.path).parent_path(), file.pid);
  }
  std::map<Inode, std::vector<std::string>> names;
  for (const auto& [directory, pid] : directories) {
    const Path from_here = proc_path(pid, "root") / directory.relative_path();
    for (const std::string& name : list_directory(from_here)) {
      struct stat status {};
      if (::lstat((from_here / name).c_str(), &status) == 0)
        names[inode_of(status)].push_back(directory / name);
    }
  }
  return names;
}

UniqueFd open_existing(const SharedFile& file) {
  for (const std::string& name : file.names) {
    if (UniqueFd fd = try_open_without_links(name, O_RDONLY | O_NONBLOCK | O_NOCTTY)) return fd;
  }
  return {};
}

bool is_as_saved(int fd, const Snapshot& snapshot, const SharedFile& file) {
  if (!access_of(file).is_met_by(access_of(fd, file.names[0])) ||
      file_size(fd, file.names[0]) != snapshot.manifest.streams[file.stream].bytes) {
    return false;
  }
  const auto extents = extents_of_stream(snapshot.chunks.extents, file.stream);
  return std::ranges::all_of(extents, [&](const Extent& extent) {
    const MutableBytes bytes = scratch_chunk().first(extent.length);
    read_at(fd, extent.offset, bytes, file.names[0]);
    return extent.is_zero() ? is_zero(bytes) : hash_of(bytes) == extent.hash;
  });
}

}  // namespace

std::vector<SharedFile> store_shared_files(Pipeline& pipeline, const std::vector<HeldFile>& files,
                                           ChunkStore& store, std::vector<StreamInfo>& streams) {
  std::vector<SharedFile> stored;
  std::map<Inode, std::vector<std::string>> names = names_beside(files);
  std::set<Inode> written;
  for (const HeldFile& file : files) {
    if (file.is_written) written.insert(inode_of(file.status));
  }
  std::set<Inode> seen;
  for (const HeldFile& file : files) {
    const Inode inode = inode_of(file.status);
    if (!file.is_shared_memory() || !seen.insert(inode).second) continue;
    const auto stream = static_cast<std::uint32_t>(streams.size());
    const auto size = static_cast<std::uint64_t>(file.status.st_size);
    streams.push_back({StreamKind::kSharedFile, file.path, 0, size});
    stored.push_back({names[inode], stream, file.status.st_mode & 07777U, file.status.st_uid,
                      file.status.st_gid, written.contains(inode)});
    if (stored.back().names.empty()) throw os_error("find " + file.path, ENOENT);

    const UniqueFd fd = file.open();
    if (!fd) throw os_error("open " + file.path, errno);
    stored.back().knows_attributes = true;
    stored.back().attributes = *access_of(fd.get(), file.path).attributes;
    pipeline.for_each(round_up(size, kChunkBytesMax) / kChunkBytesMax, [&](std::size_t i) {
      const std::uint64_t offset = i * kChunkBytesMax;
      const MutableBytes bytes = scratch_chunk().first(std::min(size - offset, kChunkBytesMax));
      if (read_at(fd.get(), offset, bytes, file.path) < bytes.size()) {
        throw Error(Outcome::kUndone, file.path + " shrank while it was being saved",
                    "Stop the program outside the job that writes to it.", ErrorId::kJobChanged);
      }
      store.store({stream, offset, i, bytes});
    });
  }
  return stored;
}

std::vector<Blocker> conflicting_shared_files(const Snapshot& snapshot) {
  std::vector<Blocker> blockers;
  for (const SharedFile& file : snapshot.manifest.shared_files) {
    const UniqueFd fd = open_existing(file);
    if (!fd || (file.is_written && !is_in_use(fd.get())) || is_as_saved(fd.get(), snapshot, file))
      continue;
    // What the job only read belongs to whoever has changed it.
    blockers.push_back(
        {0,
         fmt::format("the job's {} {}", file.names.back(),
                     file.is_written ? "is in use by another process, and has changed"
                                     : "has been changed by someone else"),
         "Move it away, or add --clone to give the job a /dev/shm of its own.",
         ErrorId::kFileChanged});
  }

  return blockers;
}

PlacedSharedFiles::~PlacedSharedFiles() {
  for (const Entry& entry : made_) {
    const int directory = entry.directory.get();
    const Path backup = backup_name(entry.name);
    if (kept_ || ::renameat(directory, backup.c_str(), directory, entry.name.c_str()) != 0) {
      ::unlinkat(directory, (kept_ ? backup : entry.name).c_str(), 0);
    }
  }
}

// Without a name, so that nobody sees it half written.
UniqueFd PlacedSharedFiles::create(const Namespaces& namespaces, const SharedFile& file) const {
  const std::string& name = file.names[0];
  const std::uint64_t size = snapshot_.manifest.streams[file.stream].bytes;
  UniqueFd fd(::openat(open_parent(namespaces, name, file).get(), ".",
                       O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!fd || ::ftruncate(fd.get(), static_cast<off_t>(size)) != 0)
    throw os_error("create " + name, errno);
  std::vector<Piece> pieces =
      resolve_pieces(extents_of_stream(snapshot_.chunks.extents, file.stream), size);
  std::erase_if(pieces, [](const Piece& piece) { return piece.extent == nullptr; });
  StreamLoader loader(pipeline_, *snapshot_.chunks.records, std::move(pieces), kWindowBytes);
  load_in_order(loader, kSlots, [&](std::uint64_t offset, Bytes bytes) {
    write_at(fd.get(), offset, bytes, name);
  });
  set_access(fd.get(), access_of(file), name);
  return fd;
}

void PlacedSharedFiles::place_within(const Namespaces& namespaces, StandIns& /*stand_ins*/) {
  // Parents first, so that each is made with its own mode.
  std::vector<NeededFile> needed = snapshot_.manifest.needed_files;
  std::ranges::sort(needed, {}, &NeededFile::path);
  for (const NeededFile& directory : needed) {
    if (!directory.is_directory || !is_in_shared_memory(directory.path)) continue;
    namespaces.run([&] {
      if (::access(directory.path.c_str(), F_OK) == 0) return;
      const UniqueFd fd =
          open_or_make_directory(directory.path, snapshot_.manifest.processes[0].uid);
      if (const auto access = access_of_directory(snapshot_.manifest, directory.path))
        return set_access(fd.get(), *access, directory.path);
      ::fchmod(fd.get(), directory.mode);
    });
  }
  for (const SharedFile& file : snapshot_.manifest.shared_files) {
    UniqueFd fd;
    namespaces.run([&] { fd = open_existing(file); });
    if (!fd || !is_as_saved(fd.get(), snapshot_, file)) fd = create(namespaces, file);
    const Path source = path_through(fd.get());
    for (const Path path : file.names) {
      UniqueFd directory = open_parent(namespaces, path, file);
      const Path name = path.filename();
      struct stat found {};
      if (::fstatat(directory.get(), name.c_str(), &found, AT_SYMLINK_NOFOLLOW) == 0) {
        if (inode_of(found) == inode_of(stat_of(fd.get()))) continue;
        ::renameat(directory.get(), name.c_str(), directory.get(), backup_name(name).c_str());
      }
      const int parent = made_.emplace_back(Entry{std::move(directory), name}).directory.get();
      if (::linkat(AT_FDCWD, source.c_str(), parent, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
        throw os_error("create " + path.string(), errno);
      }
    }
  }
}

}  // namespace ckpt
