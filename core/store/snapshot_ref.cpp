#include "core/store/snapshot_ref.h"

namespace ckpt {

namespace {

class TidyWriter final : public SnapshotSink {
 public:
  TidyWriter(Storage& storage, Path location, bool replace)
      : storage_(storage), location_(std::move(location)) {
    try {
      writer_ = storage.create(location_, id_, replace);
    } catch (...) {
      storage_.clean_up(location_, id_);
      throw;
    }
  }
  ~TidyWriter() override { storage_.clean_up(location_, id_); }

  void write(Bytes record, Done done) override { writer_->write(record, std::move(done)); }
  bool is_immediate() const override { return writer_->is_immediate(); }
  bool wants_markers() const override { return false; }
  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    writer_->commit(manifest, extents);
  }

 private:
  Storage& storage_;
  const Path location_;
  const std::string id_ = random_id();
  std::unique_ptr<SnapshotWriter> writer_;
};

class DirectoryPlace final : public SnapshotRef {
 public:
  DirectoryPlace(Storage& storage, Path location)
      : storage_(storage), location_(std::move(location)) {}

  std::string name() const override { return location_; }
  std::optional<Path> directory() const override { return location_; }
  DestinationFacts examine(bool replace) override { return storage_.examine(location_, replace); }
  std::unique_ptr<SnapshotSink> create(bool replace) override {
    return std::make_unique<TidyWriter>(storage_, location_, replace);
  }
  Snapshot open(Trust trust) override { return storage_.open(location_, trust); }

 private:
  Storage& storage_;
  const Path location_;
};

}  // namespace

SnapshotRef::Copy SnapshotRef::copy_to(Pipeline& pipeline, SnapshotSink& sink) {
  // The copy will be ours, so it must not launder what another user wrote.
  Snapshot snapshot = open(Trust::kMustBeOurs);
  pipeline.monitor().expect(snapshot.manifest.raw_bytes());
  ChunkStore store(pipeline, sink, Compression::kNever);
  store.copy_from(snapshot.chunks);
  const std::vector<Extent> extents = store.drain();
  pipeline.monitor().begin_phase("commit", "storage");
  throw_if_interrupted();
  sink.commit(snapshot.manifest, extents);
  return {snapshot.manifest, store.reused_bytes()};
}

std::unique_ptr<SnapshotRef> directory_place(Storage& storage, const Path& location) {
  return std::make_unique<DirectoryPlace>(storage, location);
}

}  // namespace ckpt
