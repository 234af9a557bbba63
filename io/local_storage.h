#pragma once

#include "io/pack_io.h"

namespace ckpt {

/// Snapshots as directories on this host. It must outlive all that it returns.
class LocalStorage final : public Storage {
 public:
  /// Writes from `write_buffers` use io_uring's registered buffers.
  LocalStorage(IoMode mode, Monitor& monitor, MutableBytes write_buffers);

  DestinationFacts examine(const Path& location, bool replace) override;
  std::unique_ptr<SnapshotWriter> create(const Path& location, const std::string& id, bool replace,
                                         const std::vector<ProcessId>& dependants) override;
  void sweep_beside(const Path& location) noexcept override;
  void clean_up(const Path& location, const std::string& id) noexcept override;
  void remove(const Path& location, const std::string& id) noexcept override;
  Snapshot open(const Path& location, Trust trust) override;
  Path rescue_path(const Path& location, const std::string& id) override;
  std::unique_ptr<RecordSink> open_rescue(std::vector<RescueFile> files) override;
  StoredChunks salvage(const std::vector<Path>& locations, const std::string& id,
                       const std::vector<Path>& files, const OpenRecord& open) override;

 private:
  static void clean_up_staging(const Path& location, const std::string& id);

  PackIo io_;
};

}  // namespace ckpt
