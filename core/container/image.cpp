#include "core/container/image.h"

#include <fmt/format.h>
#include <unistd.h>

#include "core/base/ranges.h"
#include "core/container/mounts.h"
#include "core/resources/files/file_digests.h"
#include "core/resources/saved_files/tree.h"

namespace ckpt {
namespace {

constexpr const char* kTerm = "image's content";

// One directory tree of an image, without what is mounted in it. Unlike walk_tree, it lists the
// devices by which a layer deletes the files of those below.
class Layer {
 public:
  Layer(Pipeline& pipeline, const Path& top) : pipeline_(pipeline) {
    std::error_code error;
    top_ = std::filesystem::canonical(top, error);
    if (error)
      throw os_error("read the image's layer " + top.string(), error.value()).as(Outcome::kRefused);
    for (const Mount& mount : mounts_of(::getpid())) mount_points_.insert(mount.point);
    list("");
  }

  Hash digest(FileDigests& known) const {
    const Hash state = hash_of(std::as_bytes(std::span(identities_)));
    const FileIdentity identity = {state.low, state.high};
    if (const Hash digest = known.find(identity); digest != Hash()) return digest;
    const Hash digest = read();
    if (is_settled_) known.remember(identity, digest);
    return digest;
  }

 private:
  void list(const std::string& directory) {
    pipeline_.cancellation().throw_if_requested();
    for (const std::string& name : list_directory(top_ + directory)) {
      const std::string inside = fmt::format("{}/{}", directory, name);
      FoundFile file{top_ + inside};
      // NVIDIA's hooks put this host's driver there.
      if (mount_points_.contains(file.path) || is_of_gpu_driver(inside) ||
          ::lstat(file.path.c_str(), &file.status) != 0)
        continue;
      const struct stat& status = file.status;
      if (S_ISLNK(status.st_mode)) file.target = link_target(file.path);
      identities_.push_back(identity_of(status));
      is_settled_ = is_settled_ && settled_at(status) <= start_;
      // A directory counts by what is in it, since runtimes make some to mount on.
      if (S_ISDIR(status.st_mode)) {
        if (hides_lower_layers(file.path)) outline_ += inside + '\0';
        list(inside);
        continue;
      }
      outline_ += fmt::format("{1}{0}{2}{0}{3:o} {4} {5}{0}", '\0', inside, file.target,
                              status.st_mode, status.st_uid, status.st_gid);
      if (S_ISREG(status.st_mode)) regular_files_.push_back(std::move(file));
    }
  }

  Hash read() const {
    std::vector<Hash> parts = {hash_of(text_bytes(outline_))};
    for (const auto files : batches_of(regular_files_, kFilesPerBatch)) {
      const auto batch = transformed(files, [](const FoundFile& file) {
        return FileToRead{file.path, open_found(file)};
      });
      const std::vector<Hash> digests = digests_of(pipeline_, batch);
      for (std::size_t i = 0; i < batch.size(); ++i) {
        if (digests[i] == Hash()) throw os_error("read " + batch[i].path, EIO);
        parts.push_back(digests[i]);
      }
    }
    return hash_of(std::as_bytes(std::span(parts)));
  }

  Pipeline& pipeline_;
  std::string top_;
  const std::uint64_t start_ = wall_time();
  std::set<std::string> mount_points_;
  std::string outline_;  // all but the files' contents
  std::vector<FoundFile> regular_files_;
  std::vector<FileIdentity> identities_;
  bool is_settled_ = true;
};

// A root that is no overlay counts with the container's changes, which its snapshot does not hold.
std::string digest_of_image(Pipeline& pipeline, const Path& root) {
  std::vector<Path> layers = lower_directories_of(root);
  if (layers.empty()) layers = {root};
  FileDigests known = FileDigests::of_this_host();
  const std::vector<Hash> digests =
      transformed(layers, [&](const Path& layer) { return Layer(pipeline, layer).digest(known); });
  return to_hex(hash_of(std::as_bytes(std::span(digests))));
}

}  // namespace

bool may_lose_changes(const ContainerSpec& spec, const Path& root) {
  return !spec.is_root_read_only && lower_directories_of(root).empty();
}

std::optional<KeyValue> image_term_of(Pipeline& pipeline, const Path& root) {
  const std::optional<ContainerSpec> spec = ContainerSpec::beside_root(root);
  if (!spec) return std::nullopt;
  const bool is_pinned =
      spec->annotation(ContainerSpec::kImageName).find("@sha256:") != std::string::npos;
  if (is_pinned && !may_lose_changes(*spec, root)) return std::nullopt;
  return KeyValue{kTerm, digest_of_image(pipeline, root)};
}

void check_image(Pipeline& pipeline, const ContainerInfo& container, const ContainerSetup& setup,
                 Blockers& blockers) {
  const auto term = std::ranges::find(container.terms, kTerm, &KeyValue::key);
  if (term == container.terms.end() || list_directory(setup.root).empty()) return;
  const bool is_overlay = !lower_directories_of(setup.root).empty();
  // The very directory that it ran in is as the host's files are to any other job.
  if (!is_overlay && is_same_file(setup.root, container.root)) return;
  if (digest_of_image(pipeline, setup.root) == term->value) return;
  blockers.add({0,
                is_overlay ? "the snapshot is of a container with another image: its files differ"
                           : "the container's root has other files than the original's had, and a "
                             "snapshot holds the changes only to a root that is an overlay",
                "Give this one the image that the original had, or take a new snapshot.",
                ErrorId::kContainerMismatch});
}

}  // namespace ckpt
