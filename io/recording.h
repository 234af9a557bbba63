#pragma once

#include <map>
#include <mutex>

#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Makes a copy of a snapshot out of the records that are read from it anyway. A failure to write
/// spoils the copy, and no read.
class Recording {
 public:
  /// Takes the snapshot's records, and gives it others that pass through this. Those keep it alive.
  static std::shared_ptr<Recording> of(Snapshot& snapshot, std::unique_ptr<SnapshotSink> copy);

  /// Reads what nobody has, and commits the copy. No read may be under way.
  void commit(Pipeline& pipeline);

 private:
  class Source;

  void read(RecordLocation location, MutableBytes into, RecordSource::Done done);

  Manifest manifest_;
  std::vector<Extent> extents_;
  std::mutex mutex_;
  std::map<RecordLocation, RecordLocation> places_;  // in the copy, of those that it has or will
  std::exception_ptr failure_;
  // Last, since their threads use the members above until they are destroyed.
  std::unique_ptr<SnapshotSink> copy_;
  std::unique_ptr<RecordSource> original_;
};

}  // namespace ckpt
