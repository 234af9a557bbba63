#pragma once

#include "io/directory_writer.h"

namespace ckpt {

/// The snapshot directories of this host, by their absolute paths. Commands reach them through
/// directory_repository(), and as Drafts. It must outlive all that it returns.
class LocalStorage : public Drafts {
 public:
  /// Writes from `write_buffers` use io_uring's registered buffers.
  LocalStorage(IoMode mode, Monitor& monitor, MutableBytes write_buffers);

  /// As those of Repository.
  static DestinationFacts examine(const Path& directory, bool replace);
  Snapshot open(const Path& directory, Trust trust);
  /// See Repository::check_parent.
  CheckedParts check_parent(Pipeline& pipeline, const Path& directory, const Notary* notary);
  /// Sweeps, and begins a Draft.
  std::unique_ptr<DirectoryWriter> create(const Path& directory, const std::string& id,
                                          bool replace, const std::vector<ProcessId>& dependants);

  void sweep_beside(const Path& directory) noexcept override;
  void clean_up(const Path& directory, const std::string& id) noexcept override;
  void remove(const Path& directory, const std::string& id) noexcept override;
  Path rescue_path(const Path& directory, const std::string& id) override;
  std::unique_ptr<RecordSink> open_rescue(std::vector<RescueFile> files) override;
  StoredChunks salvage(const std::vector<Path>& directories, const std::string& id,
                       const std::vector<Path>& files, const OpenRecord& open) override;

 private:
  PackIo io_;
};

}  // namespace ckpt
