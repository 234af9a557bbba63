#include "core/pipeline/repeated_records.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "core/base/mapping.h"

namespace ckpt {
namespace {

class RepeatedRecords final : public RecordSource {
 public:
  RepeatedRecords(std::unique_ptr<RecordSource> source, std::span<const RecordLocation> records,
                  std::uint64_t bytes)
      : memory_(Mapping::anonymous(bytes)), source_(std::move(source)) {
    MutableBytes rest = memory_.bytes();
    for (const RecordLocation& record : records) {
      kept_[record].bytes = rest.first(record.bytes);
      rest = rest.subspan(record.bytes);
    }
  }

  void read(RecordLocation location, MutableBytes into, Done done) override {
    const auto entry = kept_.find(location);
    if (entry == kept_.end()) return source_->read(location, into, std::move(done));
    Kept& kept = entry->second;
    std::unique_lock lock(mutex_);
    if (kept.has_arrived) {
      lock.unlock();
      std::memcpy(into.data(), kept.bytes.data(), into.size());
      return done(nullptr);
    }
    kept.readers.emplace_back(into, std::move(done));
    if (kept.readers.size() > 1) return;
    lock.unlock();
    source_->read(location, kept.bytes,
                  [this, &kept](const std::exception_ptr& failure) { hand_out(kept, failure); });
  }

  bool is_immediate() const override { return false; }
  std::string pack_name(std::uint32_t pack) const override { return source_->pack_name(pack); }
  RecordSource& as_stored() override { return source_->as_stored(); }

 private:
  struct Kept {
    MutableBytes bytes;
    bool has_arrived = false;
    std::vector<std::pair<MutableBytes, Done>> readers;  // that wait for it
  };

  void hand_out(Kept& kept, const std::exception_ptr& failure) {
    std::unique_lock lock(mutex_);
    kept.has_arrived = !failure;
    const auto readers = std::exchange(kept.readers, {});
    lock.unlock();
    for (const auto& [into, done] : readers) {
      if (!failure) std::memcpy(into.data(), kept.bytes.data(), into.size());
      done(failure);
    }
  }

  Mapping memory_;
  std::mutex mutex_;
  std::map<RecordLocation, Kept> kept_;
  const std::unique_ptr<RecordSource> source_;
};

std::map<RecordLocation, std::uint32_t> count_uses(const StoredChunks& chunks,
                                                   std::span<const StreamInfo> streams) {
  std::map<RecordLocation, std::uint32_t> uses;
  for (std::uint32_t stream = 0; stream < streams.size(); ++stream) {
    // The GPU itself copies a tracked process's repeats.
    const bool reads_once = streams[stream].kind == StreamKind::kDeviceMemory;
    std::set<RecordLocation> seen;
    for (const Extent& extent : extents_of_stream(chunks.extents, stream)) {
      if (!extent.is_zero() && (!reads_once || seen.insert(extent.record).second))
        ++uses[extent.record];
    }
  }
  return uses;
}

}  // namespace

std::uint64_t keep_repeated_records(StoredChunks& chunks, std::span<const StreamInfo> streams,
                                    std::uint64_t read_ahead) {
  const std::uint64_t budget = read_ahead / 4 * 3;
  std::unique_ptr<RecordSource>& source = chunks.records;
  if (source->is_immediate()) return read_ahead;
  const std::map<RecordLocation, std::uint32_t> uses = count_uses(chunks, streams);
  std::vector<RecordLocation> records;
  for (const auto& [record, count] : uses) {
    if (count > 1) records.push_back(record);
  }
  std::ranges::stable_sort(records, std::greater(),
                           [&](const RecordLocation& record) { return uses.at(record); });
  std::uint64_t bytes = 0;
  std::size_t count = 0;
  for (; count < records.size() && bytes + records[count].bytes <= budget; ++count)
    bytes += records[count].bytes;
  if (count > 0) {
    source = std::make_unique<RepeatedRecords>(std::move(source), std::span(records).first(count),
                                               bytes);
  }
  return read_ahead - bytes;
}

}  // namespace ckpt
