#include "core/container/held_files.h"

#include "core/container/mounts.h"
#include "core/resources/files/needed_files.h"

namespace ckpt {
namespace {

// The innermost of `points` that `path` lies in, or "/".
std::string mount_point_of(const std::string& path, const std::set<std::string>& points) {
  const auto point = std::find_if(points.rbegin(), points.rend(),
                                  [&](const std::string& one) { return lies_within(path, one); });
  return point != points.rend() ? *point : "/";
}

std::set<std::string> points_from_host(const ContainerInfo& container) {
  std::set<std::string> points = {"/"};
  for (const KeyValue& mount : container.mounts) points.insert(mount.key);
  return points;
}

}  // namespace

std::vector<HeldFile> held_files_of_container(const JobResources& job) {
  const ContainerInfo container = describe_container(job.tree[0]);
  std::set<std::string> from_host = points_from_host(container);
  if (!shared_memory_of(container).empty()) from_host.erase("/dev/shm");
  std::set<std::string> points;
  for (const Mount& mount : mounts_of(job.tree[0])) points.insert(mount.point);
  std::vector<HeldFile> files =
      without_attachments(find_held_files(job.descriptors, job.maps), job.attachments);
  // The snapshot holds the container's own mounts, and the rest have no path in the container.
  std::erase_if(files, [&](const HeldFile& file) {
    return !from_host.contains(mount_point_of(file.path, points)) ||
           (is_in_shared_memory(file.path) && S_ISDIR(file.status.st_mode)) || file.is_unlinked ||
           std::ranges::count(job.off_mounts, file.target, &OpenFile::target) > 0;
  });
  for (HeldFile& file : files) file.is_of_host = is_in_shared_memory(file.path);
  return files;
}

std::vector<Blocker> unusable_files_of_container(Pipeline& pipeline, const Manifest& manifest,
                                                 const ContainerSetup& setup) {
  const ContainerInfo& container = manifest.container;
  const std::set<std::string> points = points_from_host(container);
  std::set<std::string_view> saved;
  for (const SavedFile& file : manifest.saved_files) saved.insert(file.path);
  std::vector<RelocatedFile> files;
  for (const NeededFile& file : manifest.needed_files) {
    const std::string point = mount_point_of(file.path, points);
    if (point == "/" && saved.contains(container.root + (file.path == "/" ? "" : file.path)))
      continue;
    const Path source =
        point == "/" ? setup.root
                     : setup.source_for(*std::ranges::find(container.mounts, point, &KeyValue::key))
                           .value_or("");
    std::error_code missing;
    const Path top = std::filesystem::canonical(source, missing);
    if (missing) continue;  // check_container_setup says so
    files.push_back(
        {&file, file.path == point ? top : top / Path(file.path).lexically_relative(point)});
  }
  return unusable_files(pipeline, files);
}

}  // namespace ckpt
