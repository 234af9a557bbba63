// A job that is a whole container, seen from its host. CRIU then rebuilds its namespaces and
// mounts, and opens its files within them.

#include <fmt/core.h>
#include <sys/stat.h>

#include "core/process/container/mounts.h"
#include "core/process/container/site.h"
#include "core/process/kinds/table.h"

namespace ckpt::kinds {
namespace {

void find(JobResources& resources) {
  if (!resources.is_container) return;
  // Whatever a restore opens by a path, it opens on the host.
  std::erase_if(resources.attachments,
                [](const Attachment& one) { return one.kind == Attachment::Kind::kLog; });
  for (Attachment& attachment : resources.attachments) attachment.peer.clear();
  // A file of the host's as a standard stream is connected anew, as a pipe is.
  std::erase_if(resources.off_mounts, [&](const std::pair<pid_t, OpenFile>& held) {
    const auto& [pid, file] = held;
    if (file.fd > STDERR_FILENO && (file.flags & O_ACCMODE) != O_WRONLY) return false;
    resources.attachments.push_back(
        {Attachment::Kind::kPipe, inner_id(pid), file.fd, file.flags,
         fmt::format("file[{:x}:{:x}]", file.number("mnt_id"), file.status.st_ino)});
    return true;
  });
}

// CRIU would need a new link to such a file, and one from the image cannot have any.
void check_replaced_files(const SaveCheck& check) {
  const auto refuse_if_linked = [&](pid_t pid, const std::string& path, const std::string& entry) {
    struct stat status {};
    if (!path.ends_with(" (deleted)") || path.starts_with("/[") ||
        ::stat(proc_path(pid, entry).c_str(), &status) != 0 || !S_ISREG(status.st_mode) ||
        status.st_nlink == 0)
      return;
    check.blockers.add(
        {pid,
         fmt::format("process {} holds {}, which is of the image or has another name", pid, path),
         "Have it close that file, or restart it. Change such files before the program starts.",
         "undumpable"});
  };
  for (const auto& [pid, files] : check.resources.descriptors) {
    for (const OpenFile& file : files) {
      if (file.fd > STDERR_FILENO)
        refuse_if_linked(pid, file.target, fmt::format("fd/{}", file.fd));
    }
  }
  for (const auto& [pid, map] : check.resources.maps) {
    for (const MemoryRegion& region : map)
      refuse_if_linked(pid, region.path,
                       fmt::format("map_files/{:x}-{:x}", region.begin, region.end));
  }
}

// Probes and shells come and go by `exec`, but one that uses CUDA may be the whole job.
void check_visitors(const SaveCheck& check) {
  for (const pid_t pid : all_processes()) {
    if (check.resources.statuses.contains(pid) || !share_namespace(pid, check.root(), "pid") ||
        std::ranges::none_of(memory_map_of(pid),
                             [](const MemoryRegion& region) {
                               return region.path.find("/libcuda.so") != std::string::npos;
                             }) ||
        std::ranges::count(process_tree(check.root()), pid) > 0)
      continue;
    check.blockers.add(
        {pid,
         fmt::format(
             "process {} uses CUDA in the container, but came from `exec` and would not be saved",
             pid),
         "End it, or have the container's own command start it.", "stray-helper",
         Blocker::Weight::kDiffers});
  }
}

void check_job(const SaveCheck& check) {
  if (!check.resources.is_container) return;
  check_replaced_files(check);
  check_visitors(check);
  if (describe_container(check.root()).root.empty()) {
    check.blockers.add({check.root(), "the container's root is not mounted where ckpt runs",
                        "Run ckpt in the mount namespace of the container's engine.", "namespace"});
  }
  if (std::ranges::count(check.resources.attachments, Attachment::Kind::kTerminal,
                         &Attachment::kind) > 0) {
    check.blockers.add({check.root(), "the container has a terminal",
                        "Start it without one: no -t, and no `tty: true`.", "undumpable"});
  }
}

void instruct_criu(const JobResources& resources, CriuDump::Subject& subject) {
  subject.is_container = resources.is_container;
  if (!resources.is_container) return;
  const ContainerInfo container = describe_container(subject.root);
  for (const KeyValue& mount : container.mounts)
    subject.external.insert(fmt::format("mnt[{0}]:{0}", mount.key));
  for (const Attachment& attachment : resources.attachments) {
    if (attachment.id.starts_with("file[")) subject.external.insert(attachment.id);
  }
  struct stat network {};
  if (container.has_own_network && ::stat(proc_path(subject.root, "ns/net").c_str(), &network) == 0)
    subject.external.insert(fmt::format("net[{}]:{}", network.st_ino, kContainerNetwork));
}

void describe(const JobResources& resources, Manifest& manifest) {
  if (!resources.is_container) return;
  manifest.container = describe_container(resources.tree[0]);
  // runc's bundles and containerd's have it there.
  if (const auto spec = ContainerSpec::in_bundle(Path(manifest.container.root).parent_path()))
    manifest.container.terms = spec->terms;
}

void check_restore(const RestoreCheck& check) {
  if (check.manifest.is_container()) {
    check_container_site(check.manifest.container, check.site.for_container(check.manifest),
                         check.blockers);
  } else if (check.site.container) {
    check.blockers.add({0, "the snapshot is not of a container", "Restore it with `ckpt restore`.",
                        "wrong-snapshot"});
  }
}

}  // namespace

const Kind kContainer = {.find = find,
                         .check_job = check_job,
                         .instruct_criu = instruct_criu,
                         .describe = describe,
                         .check_restore = check_restore};

}  // namespace ckpt::kinds
