// A job that is a whole container, seen from its host. CRIU then rebuilds its namespaces and
// mounts, and opens its files within them.

#include "core/container/kind.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/base/wait.h"
#include "core/container/held_files.h"
#include "core/container/layer.h"
#include "core/container/mounts.h"
#include "core/container/setup.h"
#include "core/container/variables.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace container {

void find(JobResources& resources) {
  if (!resources.is_container) return;
  resources.files = held_files_of_container(resources);
  // Whatever a restore opens by a path, it opens on the host.
  std::erase_if(resources.attachments,
                [](const Attachment& one) { return one.kind == Attachment::Kind::kLog; });
  for (Attachment& attachment : resources.attachments) attachment.peer.clear();
  // A file of the host's as a standard stream is connected anew, as a pipe is.
  std::erase_if(resources.off_mounts, [&](const OpenFile& file) {
    if (file.fd > STDERR_FILENO && (file.flags & O_ACCMODE) != O_WRONLY) return false;
    resources.attachments.push_back(
        {Attachment::Kind::kPipe, inner_id(file.pid), file.fd, file.flags,
         fmt::format("file[{:x}:{:x}]", file.number("mnt_id"), file.status.st_ino)});
    return true;
  });
}

// CRIU would need a new link to such a file, and one from the image cannot have any.
void check_replaced_files(const SaveCheck& check) {
  const auto refuse_if_linked = [&](pid_t pid, const std::string& path, const std::string& entry) {
    if (!path.ends_with(" (deleted)") || path.starts_with("/[")) return;
    const struct stat status = stat_of(proc_path(pid, entry));
    if (!S_ISREG(status.st_mode) || status.st_nlink == 0) return;
    check.blockers.add(
        {pid,
         fmt::format("process {} holds {}, which is of the image or has another name", pid, path),
         "Have it close that file, or restart it. Change such files before the program starts.",
         ErrorId::kUndumpable});
  };
  for (const OpenFile& file : all_files(check.resources.descriptors)) {
    if (file.fd > STDERR_FILENO)
      refuse_if_linked(file.pid, file.target, fmt::format("fd/{}", file.fd));
  }
  for (const auto& [pid, map] : check.resources.maps) {
    for (const MemoryRegion& region : map)
      refuse_if_linked(pid, region.path,
                       fmt::format("map_files/{:x}-{:x}", region.begin, region.end));
  }
}

// A process from `exec` has its parent outside, and so cannot be saved. Those of probes end soon.
void check_visitors(const SaveCheck& check) {
  constexpr std::uint64_t kProbeSecondsMax = 10;
  const auto is_young = [](ProcessId id) {
    const std::uint64_t now = number_in("/proc/uptime").value_or(0);
    return now < id.start_time / ::sysconf(_SC_CLK_TCK) + kProbeSecondsMax;
  };
  for (const pid_t pid : all_processes()) {
    // Not share_namespace, which says yes for a process that we may not look at.
    if (check.resources.statuses.contains(pid) ||
        !is_same_file(proc_path(pid, "ns/pid"), proc_path(check.root(), "ns/pid")) ||
        std::ranges::count(process_tree(check.root()), pid) > 0)
      continue;
    const ProcessId id = status_or_blank(pid).id;
    const bool uses_cuda = std::ranges::any_of(memory_map_of(pid), [](const MemoryRegion& region) {
      return region.path.find("/libcuda.so") != std::string::npos;
    });
    poll_until([&] { return uses_cuda || !is_viable(id) || !is_young(id); },
               fmt::format("process {}, which came from `exec`, to end", pid), Cancellation());
    // An orphan has become a child of the container's first process.
    if (!is_viable(id) || std::ranges::count(process_tree(check.root()), pid) > 0) continue;
    check.blockers.add(
        {pid,
         fmt::format("process {} {} in the container, but came from `exec` and would not be saved",
                     pid, uses_cuda ? "uses CUDA" : "runs"),
         "End it, or have the container's own command start it.", ErrorId::kStrayHelper,
         Blocker::Weight::kDiffers});
  }
}

void check_job(const SaveCheck& check) {
  if (!check.resources.is_container) return;
  check_replaced_files(check);
  check_visitors(check);
  if (describe_container(check.root()).root.empty()) {
    check.blockers.add({check.root(), "the container's root is not mounted where ckpt runs",
                        "Run ckpt in the mount namespace of the container's engine.",
                        ErrorId::kNamespace});
  }
  if (std::ranges::count(check.resources.attachments, Attachment::Kind::kTerminal,
                         &Attachment::kind) > 0) {
    check.blockers.add({check.root(), "the container has a terminal",
                        "Start it without one: no -t, and no `tty: true`.", ErrorId::kUndumpable});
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
  if (const auto spec = ContainerSpec::beside_root(manifest.container.root)) {
    manifest.container.terms = spec->terms;
    std::ranges::move(variable_terms_of(*spec), std::back_inserter(manifest.container.terms));
  }
}

}  // namespace container

const Kind kContainer = {.find = container::find,
                         .check_job = container::check_job,
                         .instruct_criu = container::instruct_criu,
                         .describe = container::describe,
                         .capture = make<LayerCapture>};

}  // namespace ckpt::kinds
