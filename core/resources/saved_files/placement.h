#pragma once

#include "core/resources/saved_files/comparison.h"

namespace ckpt {

/// Puts a snapshot's files in place. It deletes none of the user's, and follows no symbolic link.
/// Until keep(), destroying it puts everything back.
class PlacedFiles {
 public:
  /// Keeps the references.
  PlacedFiles(Pipeline& pipeline, const Snapshot& snapshot)
      : pipeline_(pipeline), snapshot_(snapshot) {}
  PlacedFiles(const PlacedFiles&) = delete;
  PlacedFiles& operator=(const PlacedFiles&) = delete;
  ~PlacedFiles();

  /// Without `replace`, it only makes what is missing.
  void place(const FileDifferences& differences, bool replace);
  FileChanges keep();

 private:
  void move_aside(const Path& path);
  void move_aside_by_entries(const Path& directory);
  Path aside_for(const Path& path, const Path& base);
  void rewrite(const SavedFile& file, const FoundFile& found);
  void fill(std::span<const SavedFile* const> files, std::span<const UniqueFd> open);
  bool try_move_aside(const Path& path, const Path& base);
  UniqueFd make_directory(const Path& path, uid_t owner, mode_t mode);
  void give_access(const UniqueFd& fd, const SavedFile& file) const;
  UniqueFd parent_of(const Path& path);
  void make_node(const SavedFile& file);
  void make_regular_files(std::span<const SavedFile* const> files);
  void link(const Path& existing, const Path& path);
  void adjust(const SavedFile& directory);

  Pipeline& pipeline_;
  const Snapshot& snapshot_;
  const std::string id_ = random_id();
  std::vector<std::function<void()>> undo_;
  FileChanges changes_;
};

}  // namespace ckpt
