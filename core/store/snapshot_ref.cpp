#include "core/store/snapshot_ref.h"

namespace ckpt {

namespace {

class NamedSnapshot final : public SnapshotRef {
 public:
  NamedSnapshot(std::shared_ptr<Repository> repository, std::string name)
      : repository_(std::move(repository)), name_(std::move(name)) {}

  std::string name() const override { return repository_->address_of(name_); }
  std::optional<Path> directory() const override { return repository_->directory_of(name_); }
  DestinationFacts examine(bool replace) override { return repository_->examine(name_, replace); }
  std::unique_ptr<SnapshotSink> create(const CreateOptions& options) override {
    return repository_->create(name_, options);
  }
  Snapshot open(Trust trust) override { return repository_->open(name_, trust); }

 private:
  const std::shared_ptr<Repository> repository_;
  const std::string name_;
};

}  // namespace

Error needs_later_format() {
  return {Outcome::kRefused, "the snapshot needs format 2, and the peer knows only format 1",
          "Upgrade ckpt on the peer. Without that, it takes what --engine stream sends it directly "
          "with no --files, --label, --set, --signal or --encrypt-key, and copies of that from a "
          "directory.",
          ErrorId::kVersionMismatch};
}

SnapshotRef::Copy SnapshotRef::copy_to(Pipeline& pipeline, SnapshotSink& sink) {
  // The copy will be ours, so it must not launder what another user wrote.
  Snapshot snapshot = open(Trust::kMustBeOurs);
  if (sink.format() < 2 && snapshot.manifest.needs_format_2()) throw needs_later_format();
  pipeline.monitor().expect(snapshot.manifest.raw_bytes());
  ChunkStore store(pipeline, sink, Compression::kNever);
  store.copy_from(snapshot.chunks);
  const std::vector<Extent> extents = store.drain();
  pipeline.monitor().begin_phase("commit", "storage");
  pipeline.cancellation().throw_if_requested();
  sink.commit(snapshot.manifest, extents);
  return {snapshot.manifest, store.reused_bytes()};
}

std::unique_ptr<SnapshotRef> snapshot_in(std::shared_ptr<Repository> repository, std::string name) {
  return std::make_unique<NamedSnapshot>(std::move(repository), std::move(name));
}

}  // namespace ckpt
