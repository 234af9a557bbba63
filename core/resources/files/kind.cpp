// Files and directories that the job holds, and that the snapshot does not carry.

#include "core/resources/kind.h"

#include "core/resources/files/needed_files.h"

namespace ckpt::kinds {
namespace files {

void find(JobResources& resources) {
  if (resources.is_container) return;
  resources.files_and_logs = find_held_files(resources.descriptors, resources.maps);
  resources.files = without_attachments(resources.files_and_logs, resources.attachments);
}

void check_descriptor(const SaveCheck& check, const OpenFile& file) {
  if (file.info.find(" BREAKING ") != std::string::npos) {
    check.blockers.add(
        undumpable_now(file, "a lease on " + file.target + " that is being broken", "given it up"));
  }
  // CRIU or ckpt would have to open it, to save its content.
  const bool is_unreadable =
      is_in_shared_memory(file.target) && (file.flags & O_ACCMODE) == O_WRONLY;
  if (!file.has_write_lease() || (file.status.st_nlink > 0 && !is_unreadable)) return;
  check.blockers.add(
      undumpable(file, "a write lease on " + file.target, "Give up the lease in the job."));
}

std::vector<NeededNode> nodes_of(const JobResources& resources) {
  std::set<std::uint64_t> own;
  for (const pid_t pid : resources.tree) own.insert(static_cast<std::uint64_t>(inner_id(pid)));
  std::set<NeededNode> nodes;
  for (const OpenFile& file : all_files(resources.descriptors)) {
    const std::vector<std::string_view> parts = split(file.target, "/");
    if (!file.target.starts_with('/') || parts.empty() || file.target.ends_with(" (deleted)"))
      continue;
    const bool is_remade =
        std::ranges::count(resources.remade_files, file.target, &RemadeFile::path) > 0;
    const bool is_about_host =
        parts[0] == "sys" || (parts[0] == "proc" && parts.size() > 1 &&
                              !own.contains(leading_number(parts[1]).value_or(0)));
    if (S_ISFIFO(file.status.st_mode) || (is_about_host && !is_remade))
      nodes.insert({file.target, file.status.st_mode & S_IFMT});
  }
  for (const std::string& path : resources.watched_paths) {
    const mode_t type = stat_of(proc_path(resources.tree[0], "root" + path)).st_mode & S_IFMT;
    // What the job also holds is checked or saved as such.
    const bool is_held = std::ranges::count(resources.files, path, &HeldFile::path) > 0;
    if (type != 0 && !is_held && !path.starts_with("/proc/")) nodes.insert({path, type});
  }
  return {nodes.begin(), nodes.end()};
}

void check_job(const SaveCheck& check) {
  check.blockers.add(unreachable_files(check.resources.files_and_logs));
}

void describe(const JobResources& resources, Manifest& manifest) {
  if (auto lost = unreachable_files(resources.files); !lost.empty()) throw Error(std::move(lost));
  if (!resources.is_container) manifest.needed_nodes = nodes_of(resources);
}

void check_restore(const RestoreCheck& check) {
  check.blockers.add(
      unusable_files(check.pipeline, check.manifest, check.original == Original::kMayRun));
  for (const NeededNode& node : check.manifest.needed_nodes) {
    struct stat status {};
    if (::stat(node.path.c_str(), &status) == 0 && (status.st_mode & S_IFMT) == node.type) continue;
    if (!check.manifest.saved_path_of(node.path).empty()) continue;
    const bool is_fifo = S_ISFIFO(node.type);
    check.blockers.add(
        {0,
         fmt::format("the job needs {}{}, which is missing", is_fifo ? "the FIFO " : "", node.path),
         is_fifo ? "Make it again with mkfifo." : "Put it back, or restore on a host that has it.",
         ErrorId::kFileMissing});
  }
}

class Contents final : public Capture {
 public:
  explicit Contents(const CaptureScope& scope) : pipeline_(scope.pipeline) {}

  void prepare(const JobResources& job, ChunkStore& /*store*/) override {
    digests_ = read_needed_files(pipeline_, job.files, job.descriptors);
  }
  void after_freeze(const JobResources& job) override {
    needed_ = std::async(std::launch::async, [this, &job] {
      return describe_needed_files(pipeline_, job.files, digests_);
    });
  }
  void capture(const JobResources& /*job*/, ChunkStore& /*store*/, ChunkStore& /*spool*/,
               Manifest& manifest) override {
    manifest.needed_files = needed_.get();
  }

 private:
  Pipeline& pipeline_;
  FileDigests digests_;
  std::future<std::vector<NeededFile>> needed_;
};

}  // namespace files

const Kind kFiles = {.find = files::find,
                     .check_descriptor = files::check_descriptor,
                     .check_job = files::check_job,
                     .describe = files::describe,
                     .capture = make<files::Contents>,
                     .check_restore = files::check_restore};

}  // namespace ckpt::kinds
