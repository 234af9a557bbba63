#include "core/resources/saved_files/comparison.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "core/resources/files/leases.h"

namespace ckpt {
namespace {

constexpr std::size_t kNamedMax = 50;

// As with `ckpt restore >run/restore.log`.
bool is_our_output(const struct stat& status) {
  const auto is_it = [&](int fd) { return inode_of(stat_of(fd)) == inode_of(status); };
  return is_it(STDOUT_FILENO) || is_it(STDERR_FILENO);
}

bool has_saved_content(Pipeline& pipeline, const FoundFile& file, std::span<const Extent> extents) {
  const UniqueFd fd = open_found(file);
  // What the snapshot has, and then the data that has come to lie in its holes.
  std::vector<Extent> parts(extents.begin(), extents.end());
  for (const FileRange& range : ranges_of(fd.get(), file.status.st_size, true)) {
    const std::uint64_t end = range.offset + range.length;
    auto next = std::partition_point(extents.begin(), extents.end(), [&](const Extent& extent) {
      return extent.offset + extent.length <= range.offset;
    });
    for (std::uint64_t at = range.offset; at < end; ++next) {
      const std::uint64_t gap_end = next != extents.end() ? std::min(end, next->offset) : end;
      if (at < gap_end)
        parts.push_back({.length = static_cast<std::uint32_t>(gap_end - at), .offset = at});
      if (next == extents.end()) break;
      at = next->offset + next->length;
    }
  }
  std::atomic<bool> is_same = true;
  const auto compare = [&](std::size_t i) {
    const MutableBytes bytes = scratch_chunk().first(parts[i].length);
    if (is_same && (read_at(fd.get(), parts[i].offset, bytes, file.path) < bytes.size() ||
                    !(parts[i].is_zero() ? is_zero(bytes) : hash_of(bytes) == parts[i].hash)))
      is_same = false;
  };
  parts.size() == 1 ? compare(0) : pipeline.for_each(parts.size(), compare);
  return is_same;
}

class Comparison {
 public:
  Comparison(Pipeline& pipeline, const Snapshot& snapshot, bool minds_links)
      : pipeline_(pipeline), snapshot_(snapshot), minds_links_(minds_links) {
    for (const SavedFile& file : snapshot.manifest.saved_files) unmatched_[file.path] = &file;
    for (const NeededFile& file : snapshot.manifest.needed_files) {
      if (file.is_written) written_.insert(file.path);
    }
  }

  bool look_at(const FoundFile& found) {
    pipeline_.cancellation().throw_if_requested();
    const auto entry = unmatched_.find(found.path);
    if (entry == unmatched_.end()) {
      if (!is_our_output(found.status) && !may_be_of_the_image(found.path))
        differences_.appeared.push_back(found);
      return false;
    }
    const SavedFile& saved = *entry->second;
    if (S_ISDIR(saved.mode) && S_ISDIR(found.status.st_mode)) {
      const bool is_unfinished = (found.status.st_mode & (S_ISVTX | 0777U)) == kUnfinishedMode &&
                                 found.status.st_uid == ::geteuid();
      if (!has_same_access(saved, found))
        (is_unfinished ? differences_.unfinished : differences_.to_adjust).push_back(&saved);
    } else if (!is_same(saved, found)) {
      differences_.changed.push_back(found);
      if (written_.contains(saved.path) && found.status.st_ino == saved.inode &&
          found.status.st_nlink == 1 && S_ISREG(saved.mode) && has_same_access(saved, found))
        differences_.still_open.insert(&saved);
      return false;
    } else if (nanoseconds_of(found.status.st_mtim) != saved.modified) {
      differences_.touched.push_back(&saved);
    }
    unmatched_.erase(entry);
    return true;
  }

  FileDifferences finish() {
    for (const SavedFile& file : snapshot_.manifest.saved_files) {
      if (unmatched_.contains(file.path)) differences_.to_make.push_back(&file);
    }
    return std::move(differences_);
  }

 private:
  // A container's snapshot has only the changes to its root.
  bool may_be_of_the_image(const std::string& path) const {
    const ContainerInfo& container = snapshot_.manifest.container;
    if (!snapshot_.manifest.is_container() || !lies_within(path, container.root)) return false;
    const std::string_view inside = std::string_view(path).substr(container.root.size());
    return std::ranges::none_of(container.deleted, [&](const std::string& deleted) {
      return lies_within(inside, deleted);
    });
  }

  bool has_same_access(const SavedFile& saved, const FoundFile& found) const {
    return access_of(saved, snapshot_.manifest)
        .is_met_by(access_of(found.status, found.attributes));
  }

  bool is_same(const SavedFile& saved, const FoundFile& found) {
    const struct stat& status = found.status;
    if (!has_same_access(saved, found) || found.target != saved.target) return false;
    if (!S_ISREG(saved.mode)) return true;
    if (static_cast<std::uint64_t>(status.st_size) !=
        snapshot_.manifest.streams[saved.stream].bytes)
      return false;
    if (const auto other = kept_.find(saved.stream); other != kept_.end()) {
      if (other->second == status.st_ino) return true;
      if (minds_links_) return false;
    }
    if (!saved.times_tell || status.st_ino != saved.inode ||
        nanoseconds_of(status.st_ctim) != saved.changed) {
      if (leases_.would_break(status, false)) {
        throw Error(Outcome::kRefused, "another process has a lease on " + found.path,
                    "End that process.", ErrorId::kFileInUse);
      }
      if (!has_saved_content(pipeline_, found,
                             extents_of_stream(snapshot_.chunks.extents, saved.stream)))
        return false;
    }
    kept_.emplace(saved.stream, status.st_ino);
    return true;
  }

  Pipeline& pipeline_;
  const Snapshot& snapshot_;
  const bool minds_links_;
  const Leases leases_;
  std::map<std::string_view, const SavedFile*> unmatched_;
  std::set<std::string_view> written_;
  std::map<std::uint32_t, ino_t> kept_;  // by stream
  FileDifferences differences_;
};

}  // namespace

FileDifferences compare_saved_files(const RestoreScope& restore) {
  if (restore.manifest.saved_paths.empty()) return {};
  Comparison comparison(restore.pipeline, restore.snapshot, restore.options.replaces_files);
  for (const std::string& top : restore.manifest.saved_paths)
    walk_tree(top, [&](const FoundFile& found) { return comparison.look_at(found); });
  return comparison.finish();
}

std::vector<Blocker> objections_to(const FileDifferences& differences,
                                   const RestoreScope& restore) {
  std::vector<Blocker> all;
  const auto object = [&](Blocker blocker) {
    if (static_cast<std::size_t>(std::ranges::count(all, blocker.id, &Blocker::id)) < kNamedMax)
      all.push_back(std::move(blocker));
  };
  if (!restore.options.replaces_files) {
    const auto refuse = [&](const std::string& path) {
      object({0, path + " differs from the snapshot's copy",
              std::string(restore.original != Original::kMayRun
                              ? "Add"
                              : "End any copy of the job that uses it. Then add") +
                  " --restore-files, which moves it aside and puts the copy in its place.",
              ErrorId::kFileDiffers});
    };
    for (const FoundFile& file : differences.changed) refuse(file.path);
    for (const SavedFile* directory : differences.to_adjust) refuse(directory->path);
    for (const FoundFile& file : differences.appeared) {
      object({0, file.path + " has appeared since the snapshot",
              "--restore-files would move it aside.", ErrorId::kFileAppeared,
              Blocker::Weight::kWarns});
    }
    return all;
  }
  const Leases leases;
  const auto refuse_if_in_use = [&](const FoundFile& file) {
    if (S_ISREG(file.status.st_mode) &&
        (leases.would_break(file.status, true) || is_in_use(open_found(file).get()))) {
      object(
          {0,
           fmt::format("--restore-files would replace {}, and another process has it", file.path),
           "End that process, which may be left of the job. Clones cannot each have their own "
           "files at one path.",
           ErrorId::kFileInUse});
    }
    return true;
  };
  // A file that is rewritten must be nobody's. Beside a clone, the original may be running on any.
  for (const auto* files : {&differences.changed, &differences.appeared}) {
    for (const FoundFile& file : *files) {
      if (restore.original != Original::kIsGone ||
          std::ranges::count(differences.still_open, file.path, &SavedFile::path) > 0)
        walk_tree(file.path, refuse_if_in_use);
    }
  }
  return all;
}

}  // namespace ckpt
