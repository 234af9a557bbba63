#include "core/criu/trial_files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>

#include "core/base/error.h"
#include "core/criu/image_edit.h"
#include "core/criu/stand_ins.h"
#include "core/os/remote_memory.h"

namespace ckpt {
namespace {

using namespace criu_image;

std::vector<Message> areas_of(const CriuFiles& files, pid_t pid) {
  const std::vector<Message> memory = messages_of(files, fmt::format("mm-{}.img", pid));
  return memory.empty() ? memory : children(memory[0], MmEntry::kVmas);
}

// Leaves a pagemap with only its head, and returns its empty pages file.
std::vector<std::byte>& drop_pages(CriuFiles& files, std::vector<std::byte>& pagemap) {
  const Bytes head = first_entry_of(pagemap);
  const std::uint64_t id = Numbers<PagemapHead>(message_in(head))[PagemapHead::kPagesId];
  pagemap.resize(kMagicBytes + head.size());
  return files[fmt::format("pages-{}.img", id)];
}

// CRIU itself reads these two kinds of area.
void keep_essential_pages(CriuFiles& files, pid_t pid, pid_t original) {
  const auto pagemap = files.find(fmt::format("pagemap-{}.img", pid));
  if (pagemap == files.end()) return;
  std::vector<std::byte>& pages = drop_pages(files, pagemap->second);
  for (const Message& message : areas_of(files, pid)) {
    const Numbers<VmaEntry> area(message);
    if ((area[VmaEntry::kStatus] & (kVdso | kAioRing)) == 0) continue;
    const std::uint64_t bytes = area[VmaEntry::kEnd] - area[VmaEntry::kStart];
    pages.resize(pages.size() + bytes);
    read_remote(original, area[VmaEntry::kStart], MutableBytes(pages).last(bytes));
    using enum PagemapEntry;
    constexpr std::uint64_t kPresent = 4;
    Edit<PagemapEntry> entry;
    entry.set(kVaddr, area[VmaEntry::kStart]).set(kCompatNrPages, bytes / kPageBytes);
    append_entry(pagemap->second, text_bytes(entry.set(kFlags, kPresent).text()));
  }
}

// The kernel would fill a locked area, and reserve huge pages that the job itself is holding.
void unlock_memory(CriuFiles& files, pid_t pid) {
  change_area_flags(files, pid, [](const Numbers<VmaEntry>& area) {
    const std::uint64_t flags = area[VmaEntry::kFlags] & ~std::uint64_t{MAP_LOCKED};
    return (flags & MAP_HUGETLB) != 0 ? flags | MAP_NORESERVE : flags;
  });
}

// The IDs of files that are locked, or mapped to be written.
std::set<std::uint64_t> take_claimed_files(CriuFiles& files, const PidMap& pids) {
  std::set<std::uint64_t> claimed;
  std::map<pid_t, std::map<int, std::uint64_t>> ids;
  for (const Message& message : messages_of(files, "filelocks.img")) {
    const Numbers<FileLockEntry> lock(message);
    const auto pid = static_cast<pid_t>(lock[FileLockEntry::kPid]);
    if (!ids.contains(pid)) ids[pid] = file_ids_of(files, pid);
    claimed.insert(ids[pid][static_cast<int>(lock[FileLockEntry::kFd])]);
  }
  files.erase("filelocks.img");
  for (const auto& [pid, original] : pids) {
    for (const Message& message : areas_of(files, pid)) {
      const Numbers<VmaEntry> area(message);
      if ((area[VmaEntry::kStatus] & kFileShared) != 0 &&
          (area[VmaEntry::kFdflags] & O_ACCMODE) != O_RDONLY)
        claimed.insert(area[VmaEntry::kShmid]);
    }
  }
  return claimed;
}

// Of the files that have lost their name, CRIU makes ghosts anew, and links the others.
struct Remaps {
  std::set<std::uint64_t> ghosts;
  std::set<std::uint64_t> links;
};

Remaps take_remaps(CriuFiles& files) {
  Remaps remaps;
  change_messages(files, "remap-fpath.img", [&](Message message) -> Replacement {
    const Numbers<RemapFilePathEntry> remap(message);
    const std::uint64_t type = remap[RemapFilePathEntry::kRemapType];
    if (type == kGhostRemap) remaps.ghosts.insert(remap[RemapFilePathEntry::kOrigId]);
    if (type != kLinkedRemap) return std::nullopt;
    remaps.links.insert(remap[RemapFilePathEntry::kOrigId]);
    return "";
  });
  return remaps;
}

// A file of /proc about a process that the copy's namespace does not have.
bool is_about_outsider(const std::string& path, const PidMap& pids) {
  constexpr std::string_view kProc = "/proc/";
  const auto pid =
      path.starts_with(kProc) ? leading_number(path.substr(kProc.size())) : std::nullopt;
  return pid && !pids.contains(static_cast<pid_t>(*pid));
}

// Where the copy sees the scratch directory.
struct Scratch {
  Path path;
  std::optional<std::uint64_t> mount;  // in a container
};

// A container gets it as one more mount from the host. That needs a directory to cover, and this
// is one that every container has and none keeps open.
Scratch mount_scratch(CriuFiles& files) {
  using enum MntEntry;
  constexpr std::uint64_t kTmpfs = 5;
  const Scratch scratch{"/proc/tty", INT32_MAX};
  for (auto& [name, image] : files) {
    if (!name.starts_with("mountpoints-")) continue;
    for (const Message& mount : messages_of(files, name)) {
      if (child(mount, kMountpoint).to_string() != scratch.path.parent_path()) continue;
      Edit<MntEntry> entry;
      entry.set(kFstype, kTmpfs).set(kMntId, *scratch.mount).set(kRootDev, *scratch.mount);
      entry.set(kParentMntId, Numbers<MntEntry>(mount)[kMntId]).set(kFlags, 0).set(kRoot, "/");
      entry.set(kMountpoint, scratch.path).set(kSource, "tmpfs").set(kOptions, "");
      append_entry(image, text_bytes(entry.set(kExtKey, kScratchMount).text()));
      return scratch;
    }
  }
  throw Error(Outcome::kUndone, "a container without /proc cannot have a trial restore",
              "Mount /proc in it. --no-trial ends it without knowing that it can come back.",
              ErrorId::kNoTrial);
}

std::map<Path, mode_t> move_files(CriuFiles& files, const PidMap& pids, const Scratch& scratch) {
  using enum RegFileEntry;
  const std::set<std::uint64_t> claimed = take_claimed_files(files, pids);
  const Remaps remaps = take_remaps(files);
  // By name, since a lease is broken through any descriptor.
  std::set<std::string> moved;
  for (const Message& entry : messages_of(files, "files.img")) {
    const Message file = child(entry, FileEntry::kReg);
    const Numbers<RegFileEntry> field(file);
    const std::string name = child(file, kName).to_string();
    const bool is_written = (field[kFlags] & O_ACCMODE) != O_RDONLY || claimed.contains(field[kId]);
    const bool is_of_network =
        name.starts_with("/proc/") && name.find("/net/") != std::string::npos;
    if ((S_ISREG(field[kMode]) && is_written) || S_ISFIFO(field[kMode]) || is_of_network ||
        remaps.links.contains(field[kId]) || is_about_outsider(name, pids))
      moved.insert(name);
  }
  std::map<Path, mode_t> needed;
  change_files(files, FileEntry::kReg, [&](Message file) -> Replacement {
    const Numbers<RegFileEntry> field(file);
    const bool is_ghost = remaps.ghosts.contains(field[kId]);
    if (!is_ghost && !moved.contains(child(file, kName).to_string())) return std::nullopt;
    const Path name = std::to_string(field[kId]);
    if (!is_ghost) needed[name] = field[kMode] & S_IFMT;
    Edit<RegFileEntry> edit(file);
    if (scratch.mount) edit.set(kMntId, 2 * *scratch.mount);  // as a sint32 is encoded
    return edit.set(kName, scratch.path / name)
        .set(kPos, 0)
        .erase(kSize)
        .erase(kMode)
        .erase(kBuildId)
        .text();
  });
  return needed;
}

void move_sockets(CriuFiles& files) {
  // CRIU would delete the job's socket files. An abstract name belongs to the copy's network.
  change_files(files, FileEntry::kUsk, [](Message socket) -> Replacement {
    using enum UnixSkEntry;
    const Message name = child(socket, kName);
    if (name.empty() || name.data()[0] == '\0') return std::nullopt;
    Edit<UnixSkEntry> edit(socket);
    edit.set(kName, fmt::format("{}ckpt-trial-{}", '\0', Numbers<UnixSkEntry>(socket)[kIno]));
    return edit.erase(kNameDir).erase(kDeleted).erase(kFilePerms).text();
  });
  // That network has only one interface.
  change_files(files, FileEntry::kIsk, [](Message socket) {
    using enum InetSkEntry;
    Edit<InetSkEntry> edit(socket);
    if (!child(socket, kIfname).empty()) edit.set(kIfname, "lo");
    Edit<SkOptsEntry> options(child(socket, kOpts));
    return edit.set(kOpts, options.erase(SkOptsEntry::kSoBoundDev).text()).text();
  });
  change_files(files, FileEntry::kPsk, [](Message socket) {
    using enum PacketSockEntry;
    return Edit<PacketSockEntry>(socket).set(kIfindex, 0).erase(kMclist).text();
  });
}

}  // namespace

void leave_clock(CriuFiles& files, pid_t root) {
  std::erase_if(files, [](const auto& file) { return file.first.starts_with("timens-"); });
  // This image alone has one magic number, and not two.
  constexpr std::ptrdiff_t kMissingMagic = 4;
  std::vector<std::byte>& image = files["inventory.img"];
  image.insert(image.begin(), kMissingMagic, std::byte{0});
  // CRIU makes the namespaces in which the job differed from itself.
  for (const Message& ids : messages_of(files, fmt::format("ids-{}.img", root))) {
    using enum TaskKobjIdsEntry;
    change_messages(files, "inventory.img", [&](Message inventory) {
      Edit<TaskKobjIdsEntry> own(child(inventory, InventoryEntry::kRootIds));
      own.set(kTimeNsId, Numbers<TaskKobjIdsEntry>(ids)[kTimeNsId]);
      return Edit<InventoryEntry>(inventory).set(InventoryEntry::kRootIds, own.text()).text();
    });
  }
  image.erase(image.begin(), image.begin() + kMissingMagic);
}

std::map<Path, mode_t> make_harmless(CriuFiles& files, const PidMap& pids,
                                     const std::optional<Path>& scratch) {
  for (auto& [name, image] : files) {
    if (name.starts_with("pagemap-shmem-")) drop_pages(files, image);
    if (name.starts_with("ghost-file-")) image.resize(kMagicBytes + first_entry_of(image).size());
  }
  for (const auto& [pid, original] : pids) {
    keep_essential_pages(files, pid, original);
    unlock_memory(files, pid);
  }
  move_sockets(files);
  return move_files(files, pids, scratch ? Scratch{*scratch} : mount_scratch(files));
}

}  // namespace ckpt
