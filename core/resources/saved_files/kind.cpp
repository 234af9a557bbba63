// The files that --files names. The snapshot carries their content.

#include "core/resources/kind.h"

#include "core/os/state_directory.h"
#include "core/resources/saved_files/capture.h"
#include "core/resources/saved_files/placement.h"

namespace ckpt::kinds {
namespace saved_files {

// Those that would be moved or changed, or lose an entry.
std::set<Path> directories_touched_by(const FileDifferences& differences) {
  std::set<Path> touched;
  for (const SavedFile* directory : differences.to_adjust) touched.insert(directory->path);
  for (const auto* files : {&differences.changed, &differences.appeared}) {
    for (const FoundFile& file : *files) {
      touched.insert(Path(file.path).parent_path());
      walk_tree(file.path, [&](const FoundFile& within) {
        if (S_ISDIR(within.status.st_mode)) touched.insert(within.path);
        return true;
      });
    }
  }
  return touched;
}

class Files final : public Rebuild {
 public:
  explicit Files(const RestoreScope& scope)
      : scope_(scope), placed_(scope.pipeline, scope.snapshot) {}

  // Clones that start together would each put back the same missing files.
  void reserve() override {
    if (scope_.manifest.saved_paths.empty() || scope_.manifest.is_container()) return;
    lock_.emplace(HostLock::acquire(
        "files-" + to_hex(hash_of(text_bytes(scope_.manifest.saved_paths[0]))),
        "another restore to put back the job's files", scope_.pipeline.cancellation()));
  }

  void check(Blockers& blockers) override {
    blockers.attempt([&] {
      differences_ = compare_saved_files(scope_);
      blockers.add(objections_to(differences_, scope_));
      check_directories(blockers);
    });
  }

  void place(Namespaces::Plan& /*plan*/) override {
    // A job may have been suspended to one of them since the check, to make room on the GPU.
    Blockers blockers;
    check_directories(blockers);
    blockers.throw_if_any();
    placed_.place(differences_, scope_.options.replaces_files);
    lock_.reset();
  }

  void keep() override { scope_.report.files = placed_.keep(); }

 private:
  void check_directories(Blockers& blockers) const {
    if (!scope_.options.replaces_files) return;
    const std::set<Path> touched = directories_touched_by(differences_);
    for (const auto& [directory, reason] : scope_.reasons_to_keep(touched)) {
      blockers.add(
          {0, fmt::format("--restore-files would disturb {}: {}", directory.string(), reason),
           "Resume that job, or let that command end. Copy a snapshot to a place outside the saved "
           "paths, and restore it from there.",
           ErrorId::kInUse});
    }
  }

  const RestoreScope& scope_;
  std::optional<HostLock> lock_;
  FileDifferences differences_;
  PlacedFiles placed_;
};

std::unique_ptr<Capture> capture(const CaptureScope& scope) {
  return std::make_unique<FileCapture>(scope, scope.options.files);
}

}  // namespace saved_files

const Kind kSavedFiles = {.capture = saved_files::capture, .rebuild = make<saved_files::Files>};

}  // namespace ckpt::kinds
