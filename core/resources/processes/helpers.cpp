// Processes that the job started, and that are no longer its descendants, since their parent ended.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace helpers {

// What another process is unlikely to hold unless it had it from the job: the far ends of the job's
// socket pairs and pipes, its standard streams aside.
std::set<std::string> far_ends_of(const JobResources& resources) {
  std::set<std::string> ends = resources.sockets.far_ends_of_own_pairs;
  for (const Attachment& attachment : resources.attachments) {
    if (attachment.kind == Attachment::Kind::kPipe) ends.insert(attachment.id);
  }
  for (const OpenFile& file : resources.descriptors[0].files) {
    if (file.fd <= STDERR_FILENO) ends.erase(file.target);
  }
  return ends;
}

// What an older process holds too came from the job's launcher, as the pipe of make's job server
// does.
void erase_inherited(std::set<std::string>& ends, const ProcessStatus& root) {
  for (const pid_t pid : ends.empty() ? std::vector<pid_t>() : all_processes()) {
    const std::optional<ProcessStatus> other = process_status(pid);
    if (!other || (other->id.start_time >= root.id.start_time && pid != root.parent)) continue;
    for (const OpenFile& file : open_files_of(pid)) ends.erase(file.target);
  }
}

bool shares_memory(pid_t pid, const JobResources& resources) {
  const auto is_nameless = [](const MemoryRegion& region) {
    return region.permissions == "rw-s" &&
           (region.path == "/dev/zero (deleted)" || region.path.starts_with("/memfd:"));
  };
  std::set<std::uint64_t> inodes;
  for (const auto& [member, map] : resources.maps) {
    for (const MemoryRegion& region : map) {
      if (is_nameless(region)) inodes.insert(region.inode);
    }
  }
  return !inodes.empty() &&
         std::ranges::any_of(memory_map_of(pid), [&](const MemoryRegion& region) {
           return is_nameless(region) && inodes.contains(region.inode);
         });
}

// Why `other`, which began after the job, seems to be the job's; or nothing.
const char* sign_of_descent(const ProcessStatus& other, const JobResources& resources,
                            const std::set<std::string>& far_ends) {
  if (resources.statuses.contains(other.session)) return "is in its session";
  const auto parent = process_status(other.parent);
  const auto roots_parent = process_status(resources.statuses.at(resources.tree[0]).parent);
  // The rest of a shell's pipeline shares the group too, and also the job's parent.
  if (resources.statuses.contains(other.group) && parent && parent->session != other.session &&
      roots_parent && roots_parent->session == other.session)
    return "is in its process group";
  if (other.forked_without_exec && shares_memory(other.id.pid, resources))
    return "shares its memory";
  if (far_ends.empty()) return nullptr;
  for (const OpenFile& file : open_files_of(other.id.pid)) {
    if (far_ends.contains(file.target)) return "has the other end of its pipe or socket";
  }
  return nullptr;
}

void check_job(const SaveCheck& check) {
  const JobResources& resources = check.resources;
  const auto root = resources.statuses.find(check.root());
  if (root == resources.statuses.end()) return;
  std::set<std::string> far_ends = far_ends_of(resources);
  erase_inherited(far_ends, root->second);
  for (const pid_t pid : all_processes()) {
    const std::optional<ProcessStatus> other = process_status(pid);
    if (!other || other->has_ended() || other->id.start_time < root->second.id.start_time ||
        resources.statuses.contains(pid))
      continue;
    const char* sign = sign_of_descent(*other, resources, far_ends);
    if (sign == nullptr) continue;
    // It may be a child that is newer than the survey, or this very command.
    const std::vector<std::string> command = command_of(pid);
    if (std::ranges::count(process_tree(check.root()), pid) > 0 || !is_viable(other->id) ||
        command.empty() || pid == ::getpid() || pid == ::getppid())
      continue;
    check.blockers.add(
        {pid,
         fmt::format("process {} ({}) has left the job's tree but {}, and would "
                     "not be saved",
                     pid, command[0], sign),
         "End it, or start the job under a subreaper such as `tini -s` and save that.",
         ErrorId::kStrayHelper, Blocker::Weight::kDiffers});
  }
}

}  // namespace helpers

const Kind kHelpers = {.check_job = helpers::check_job};

}  // namespace ckpt::kinds
