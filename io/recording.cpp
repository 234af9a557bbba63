#include "io/recording.h"

namespace ckpt {

class Recording::Source final : public RecordSource {
 public:
  explicit Source(std::shared_ptr<Recording> recording) : recording_(std::move(recording)) {}

  void read(RecordLocation location, MutableBytes into, Done done) override {
    recording_->read(location, into, std::move(done));
  }
  void expect(std::vector<RecordLocation>&& records) override {
    original().expect(std::move(records));
  }
  bool is_immediate() const override { return false; }
  std::string pack_name(std::uint32_t pack) const override { return original().pack_name(pack); }
  RecordSource& as_stored() override { return original().as_stored(); }

 private:
  RecordSource& original() const { return *recording_->original_; }

  const std::shared_ptr<Recording> recording_;
};

std::shared_ptr<Recording> Recording::of(Snapshot& snapshot, std::unique_ptr<SnapshotSink> copy) {
  auto recording = std::make_shared<Recording>();
  recording->manifest_ = snapshot.manifest;
  recording->extents_ = snapshot.chunks.extents;
  recording->copy_ = std::move(copy);
  recording->original_ =
      std::exchange(snapshot.chunks.records, std::make_unique<Source>(recording));
  return recording;
}

// The reader gets the record only once it is written, since it may decrypt it in place.
void Recording::read(RecordLocation location, MutableBytes into, RecordSource::Done done) {
  original_->read(location, into, [=, this, done = std::move(done)](const auto& failure) {
    std::unique_lock lock(mutex_);
    const bool is_wanted = !failure && !failure_ && places_.try_emplace(location).second;
    lock.unlock();
    if (!is_wanted) return done(failure);
    copy_->write(into, [=, this](RecordLocation place, const std::exception_ptr& not_written) {
      {
        const std::lock_guard relock(mutex_);
        places_[location] = place;
        if (not_written) failure_ = not_written;
      }
      done(nullptr);
    });
  });
}

void Recording::commit(Pipeline& pipeline) {
  if (failure_) std::rethrow_exception(failure_);
  for (Extent& extent : extents_) {
    if (extent.is_zero()) continue;
    if (!places_.contains(extent.record)) {
      pipeline.cancellation().throw_if_requested();
      places_[extent.record] = write_now(*copy_, pipeline.read_record(*original_, extent.record));
    }
    extent.record = places_.at(extent.record);
  }
  copy_->commit(manifest_, extents_);
}

}  // namespace ckpt
