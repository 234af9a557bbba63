#pragma once

#include <mutex>
#include <vector>

#include "core/pipeline/records.h"

namespace ckpt {

/// Records in this process's memory. They end with it, so this is only for state that may be lost.
class MemoryPack : public RecordSink, public RecordSource {
 public:
  void write(Bytes record, RecordSink::Done done) override {
    std::unique_lock lock(mutex_);
    const RecordLocation location{0, static_cast<std::uint32_t>(record.size()), bytes_.size()};
    bytes_.insert(bytes_.end(), record.begin(), record.end());
    lock.unlock();
    done(location, nullptr);
  }

  void read(RecordLocation location, MutableBytes into, RecordSource::Done done) override {
    std::unique_lock lock(mutex_);
    std::memcpy(into.data(), &bytes_.at(location.offset), into.size());
    lock.unlock();
    done(nullptr);
  }

  bool is_immediate() const override { return true; }
  std::string pack_name(std::uint32_t /*pack*/) const override { return "the pack in memory"; }

 private:
  std::mutex mutex_;
  std::vector<std::byte> bytes_;
};

}  // namespace ckpt
