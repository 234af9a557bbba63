#include "core/container/layer.h"

#include <fcntl.h>
#include <fmt/core.h>

#include "core/container/image.h"
#include "core/container/mounts.h"

namespace ckpt {
namespace {

bool is_whiteout(const Path& upper) {
  const struct stat status = lstat_of(upper);
  return S_ISCHR(status.st_mode) && status.st_rdev == 0;
}

std::optional<struct stat> status_of(const Path& path) {
  const UniqueFd parent = try_open_without_links(path.parent_path(), O_PATH | O_DIRECTORY);
  struct stat status {};
  if (::fstatat(parent.get(), path.filename().c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0)
    return {};
  return status;
}

}  // namespace

void LayerCapture::prepare(const JobResources& job, ChunkStore& /*store*/) {
  if (job.is_container && scope_.options.takes_layer)
    image_ = image_term_of(scope_.pipeline, describe_container(job.tree[0]).root);
}

void LayerCapture::check(const JobResources& job, Blockers& blockers) {
  if (!job.is_container || !scope_.options.takes_layer) return;
  blockers.attempt([&] {
    ContainerInfo container = describe_container(job.tree[0]);
    if (!container.root.empty()) changes_of(container).check_tree(blockers);
  });
}

void LayerCapture::capture(const JobResources& job, ChunkStore& store, ChunkStore& spool,
                           Manifest& manifest) {
  if (!job.is_container || !scope_.options.takes_layer) return;
  if (image_) manifest.container.terms.push_back(*image_);
  changes_of(manifest.container).capture(job, store, spool, manifest);
}

// The upper directory says which files to take. They are read through the overlay, since the upper
// one may have only a file's attributes.
FileCapture LayerCapture::changes_of(ContainerInfo& container) const {
  const std::optional<Path> upper = upper_directory_of(container.root);
  std::vector<Path> paths;
  if (upper) paths.emplace_back(container.root);
  if (const Path shared = shared_memory_of(container); !shared.empty()) paths.push_back(shared);
  // `whole` is the directory that is being taken with all that is in it.
  const auto has_changed = [&container, upper,
                            whole = std::string()](const FoundFile& file) mutable {
    if (!upper || !lies_within(file.path, container.root) ||
        (!whole.empty() && lies_within(file.path, whole)))
      return true;
    const std::string inside = file.path.substr(container.root.size());
    const Path change = upper->native() + inside;
    if (struct stat status{}; ::lstat(change.c_str(), &status) != 0) return false;
    if (!S_ISDIR(file.status.st_mode)) return true;
    if (!inside.empty() && hides_lower_layers(change)) {
      whole = file.path;
      container.deleted.push_back(inside);
    }
    for (const std::string& name : list_directory(change)) {
      if (is_whiteout(change / name))
        container.deleted.push_back(fmt::format("{}/{}", inside, name));
    }
    return true;
  };
  return {scope_, paths, has_changed};
}

void PlacedLayer::place(Namespaces::Plan& /*plan*/) {
  Manifest& manifest = manifest_;
  const Path& root = setup_.root;
  const auto new_top = [&](std::string_view top) {
    return top == manifest.container.root
               ? root
               : std::filesystem::canonical(setup_.mounts.at("/dev/shm"));
  };
  std::set<std::string> saved;
  FileDifferences differences;
  for (SavedFile& file : manifest.saved_files) {
    const std::string_view top = manifest.saved_path_of(file.path);
    file.path.replace(0, top.size(), new_top(top));
    saved.insert(file.path);
    const std::optional<struct stat> status = status_of(file.path);
    const bool stays = status && S_ISDIR(status->st_mode) && S_ISDIR(file.mode);
    (stays ? differences.to_adjust : differences.to_make).push_back(&file);
    if (status && !stays) differences.changed.push_back({file.path, *status});
  }
  for (std::string& top : manifest.saved_paths) top = new_top(top);
  files_.place(differences, true);

  for (const std::string& path : manifest.container.deleted) {
    walk_tree(root.native() + path, [&](const FoundFile& file) {
      if (!saved.contains(file.path)) deleted_.emplace_back(file.path);
      return saved.contains(file.path);
    });
  }
}

void PlacedLayer::before_running() {
  for (const auto& [path, aside] : files_.keep().moved_aside)
    remove_tree(aside.substr(0, aside.find('/', aside.find(kAsidePrefix))));
  for (const Path& path : std::exchange(deleted_, {})) remove_tree(path);
}

}  // namespace ckpt
