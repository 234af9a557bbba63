#include "core/criu/former_inodes.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>

#include <cerrno>
#include <set>

#include "core/base/log.h"
#include "core/criu/image_edit.h"
#include "core/os/mounts.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

// Far more files than a node's loaders make while one batch lives.
constexpr std::uint64_t kNear = 20'000;
constexpr std::uint64_t kBatchSecondsMax = 600;
constexpr std::uint64_t kSkippedPerTask = 1000;
constexpr std::uint64_t kSkippedInSilenceMax = 1'000'000;

struct Tensors {
  std::vector<std::string> images;
  std::uint64_t mount = 0;
};

Tensors tensors_in(const CriuFiles& files) {
  using namespace criu_image;
  std::map<std::uint64_t, std::uint64_t> ghost_of;
  for (const Message& message : messages_of(files, "remap-fpath.img")) {
    using enum RemapFilePathEntry;
    const Numbers<RemapFilePathEntry> remap(message);
    if (remap[kRemapType] == kGhostRemap) ghost_of[remap[kOrigId]] = remap[kRemapId];
  }
  if (ghost_of.empty()) return {};
  std::set<std::string> images;
  std::uint64_t mount = 0;
  for (const Message& entry : messages_of(files, "files.img")) {
    const auto ghost = ghost_of.find(Numbers<FileEntry>(entry)[FileEntry::kId]);
    if (ghost == ghost_of.end()) continue;
    const Message file = child(entry, FileEntry::kReg);
    if (!child(file, RegFileEntry::kName).to_string().starts_with("/dev/shm/torch_")) continue;
    images.insert(fmt::format("ghost-file-{:x}.img", ghost->second));
    mount = Numbers<RegFileEntry>(file)[RegFileEntry::kMntId] / 2;  // as a sint32 is encoded
  }
  return {{images.begin(), images.end()}, mount};
}

UniqueFd make_nameless_file(int directory) {
  UniqueFd file(::openat(directory, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
  if (!file) throw os_error("create a file in the job's /dev/shm", errno);
  return file;
}

}  // namespace

FormerInodes::FormerInodes(Pipeline& pipeline, const CriuFiles& files, const ReadStart& read_start,
                           std::uint64_t frozen) {
  const Tensors tensors = tensors_in(files);
  mount_ = tensors.mount;
  inodes_.resize(tensors.images.size());
  pipeline.for_each(inodes_.size(), [&](std::size_t i) {
    using namespace criu_image;
    using enum GhostFileEntry;
    const std::vector<std::byte> start = read_start(tensors.images[i]);
    const Message message = message_in(first_entry_of(start));
    const Numbers<GhostFileEntry> ghost(message);
    const std::uint64_t made = Numbers<Timeval>(child(message, kMtim))[Timeval::kTvSec];
    // The kernel's own form has 20 bits for the minor number.
    inodes_[i] = {ghost[kIno], makedev(ghost[kDev] >> 20, ghost[kDev] & 0xfffff),
                  made + kBatchSecondsMax < frozen / 1'000'000'000};
  });
  std::ranges::sort(inodes_, {}, &Former::number);
}

std::uint64_t FormerInodes::count_to_skip(dev_t device, ino_t last) const {
  ino_t reached = last;
  for (const Former& former : inodes_) {
    if (former.number <= reached + kNear || (former.is_lasting && former.device == device))
      reached = std::max(reached, former.number);
  }
  return reached - last;
}

void FormerInodes::retire(Pipeline& pipeline, const Namespaces& namespaces) const {
  if (inodes_.empty()) return;
  UniqueFd directory;
  namespaces.run([&] { directory = open_file("/dev/shm", O_PATH); });
  retire_in(pipeline, directory);
}

// `init` has yet to enter the container's root. CRIU keeps the mounts side by side in a folder of
// its own, or as a tree where the kernel is older than 5.15.
void FormerInodes::retire_in_container(Pipeline& pipeline, pid_t init) const {
  if (inodes_.empty()) return;
  for (const Mount& mount : mounts_of(init)) {
    if (mount.point.find("/.criu.mntns.") != std::string::npos &&
        (mount.point.ends_with(fmt::format("/mnt-{:010}", mount_)) ||
         mount.point.ends_with("-0000000000/dev/shm"))) {
      return retire_in(pipeline, open_file(proc_path(init, "root" + mount.point), O_PATH));
    }
  }
  log::warning("the container's /dev/shm is no mount, so PyTorch may mix up its loader's batches",
               "Mount a tmpfs there.");
}

void FormerInodes::retire_in(Pipeline& pipeline, const UniqueFd& directory) const {
  struct statfs system {};
  if (::fstatfs(directory.get(), &system) != 0 || system.f_type != TMPFS_MAGIC) return;
  // A tmpfs counts its files, and there is no way to set the count.
  const struct stat last = stat_of(make_nameless_file(directory.get()).get());
  const std::uint64_t count = count_to_skip(last.st_dev, last.st_ino);
  if (count > kSkippedInSilenceMax) {
    log::note(fmt::format(
        "passing over {} inode numbers in /dev/shm, by which PyTorch knows older tensors", count));
  }
  pipeline.for_each(round_up(count, kSkippedPerTask) / kSkippedPerTask, [&](std::size_t task) {
    const std::uint64_t share = std::min(kSkippedPerTask, count - task * kSkippedPerTask);
    for (std::uint64_t i = 0; i < share; ++i) make_nameless_file(directory.get());
  });
}

}  // namespace ckpt
