#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/format/extent.h"
#include "core/format/manifest.h"

// The two ends of the pipeline, as the rest of core sees them.
namespace ckpt {

class Pipeline;

/// Tells what was stored with the user's key from what only has the right checksums. Any thread may
/// use it.
class Notary {
 public:
  virtual ~Notary() = default;

  /// Whether `record` is encrypted, authentic, and of that content. Its bytes are garbage
  /// afterwards.
  virtual bool vouches_for(MutableBytes record, Hash hash, std::uint32_t length) const = 0;
  /// Text that nobody could make for `facts` without the key.
  virtual std::string voucher_for(Bytes facts) const = 0;
};

class RecordSink {
 public:
  /// Gets the record's place, or why it was not written. Must not throw.
  using Done = std::function<void(RecordLocation, std::exception_ptr)>;

  virtual ~RecordSink() = default;

  /// Appends `record`, which must be page-aligned and stay valid until `done` runs. Any thread
  /// may call this. `done` runs exactly once, on any thread, perhaps before this returns; after a
  /// success the record outlives this process.
  virtual void write(Bytes record, Done done) = 0;
  /// Writes are plain memory copies that finish within write().
  virtual bool is_immediate() const = 0;
  /// Whether it also wants the records without a payload, which let packs be read without an index.
  virtual bool wants_markers() const { return true; }
  /// Checks now all that reuse() could find, if it can. Call it before any write.
  virtual void check_reusable(Pipeline& /*pipeline*/) {}
  /// Whether reuse() is certain to find this content, since check_reusable() has.
  virtual bool has_checked(Hash /*hash*/) const { return false; }
  /// A quick guess at whether reuse() would find this content.
  virtual bool may_have(Hash /*hash*/) const { return false; }
  /// Says that reuse() will be asked for this content, so that a sink can find many answers at
  /// once. Any thread may call this; it neither waits nor throws.
  virtual void look_ahead(Hash /*hash*/, std::uint32_t /*length*/) {}
  /// A record with this content that the sink had before, has checked, and from now on holds as
  /// safely as a written one. Any thread may call this; it may wait for I/O.
  virtual std::optional<RecordLocation> reuse(Hash /*hash*/, std::uint32_t /*length*/) {
    return {};
  }
};

class RecordSource {
 public:
  using Done = std::function<void(std::exception_ptr)>;

  struct Detour {
    RecordLocation record;
    bool is_read_again = false;  ///< In its turn.
  };

  virtual ~RecordSource() = default;

  /// Fills `into`, page-aligned and `location.bytes` long. Threads and `done` as for RecordSink.
  virtual void read(RecordLocation location, MutableBytes into, Done done) = 0;
  /// Says which streams the records make up, where encryption hid that from the source. No read
  /// may be under way.
  virtual void describe(std::span<const Extent> /*extents*/,
                        std::span<const StreamInfo> /*streams*/) {}
  /// Says that these will be read in a while, in this order. Call it once, before any read.
  virtual void expect(std::vector<RecordLocation>&& /*records*/) {}
  /// Says that these will be read in a moment, out of their streams' order.
  virtual void expect_detours(std::span<const Detour> /*detours*/) {}
  /// Reads are plain memory copies that finish within read(), so reading ahead gains nothing.
  virtual bool is_immediate() const = 0;
  virtual std::string pack_name(std::uint32_t pack) const = 0;
  /// The source that reads any range of the packs as it lies there, and decrypts nothing.
  virtual RecordSource& as_stored() { return *this; }
};

/// A snapshot under construction, anywhere.
class SnapshotSink : public RecordSink {
 public:
  /// Makes the snapshot durable, then gives it its name. Fills in the manifest's format, packs and
  /// index, and its ID if it has none. No write may be under way. If this throws, the name is as it
  /// was.
  virtual void commit(Manifest& manifest, std::span<const Extent> extents) = 0;
  /// Reads the records whose writes have completed, for as long as this sink lives. Null unless it
  /// writes a Draft in a directory.
  virtual std::unique_ptr<RecordSource> read_back() { return nullptr; }
  /// Frees the room of a written record, if it can. Only for a spool. Any thread may call this.
  virtual void discard(RecordLocation /*record*/) noexcept {}
};

/// Extents in index order, and the records they point to.
struct StoredChunks {
  std::vector<Extent> extents;
  std::unique_ptr<RecordSource> records;
};

struct Snapshot {
  Manifest manifest;
  StoredChunks chunks;
};

}  // namespace ckpt
