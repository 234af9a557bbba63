#pragma once

#include <deque>
#include <optional>

#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Where a StreamLoader puts a stream: a bounded queue of slots, reserved in order and filled in
/// any order.
class ChunkOutlet {
 public:
  struct Slot {
    std::uint64_t ticket = 0;
    MutableBytes bytes;  ///< kChunkBytesMax long.
  };

  virtual ~ChunkOutlet() = default;

  /// The next slot, or nothing if none came free within a poll interval.
  virtual std::optional<Slot> reserve() = 0;
  /// The slot holds the checked chunk of `piece`, or nothing if the piece is zeros. Called on any
  /// thread; must not throw.
  virtual void commit(const Slot& slot, const Piece& piece) = 0;
  /// False ends the delivery early.
  virtual bool wants_more() const { return true; }
};

/// The restoring half of the pipeline, for one stream: read ahead, decode, check. It starts to
/// read when it is constructed, so storage works while the stream's consumer is not yet there.
class StreamLoader {
 public:
  /// Holds at most `window_bytes` of records. `pieces` come from resolve_pieces.
  StreamLoader(Pipeline& pipeline, RecordSource& source, std::vector<Piece> pieces,
               std::size_t window_bytes);
  ~StreamLoader();

  /// What it really takes, which for a short stream is less than it may.
  std::size_t window_bytes() const { return window_.bytes().size(); }

  /// Commits the pieces to `outlet`, long runs of zeros in parts, and returns when all are
  /// committed or the outlet wants no more. A chunk that fails its check is never committed: this
  /// throws instead. Call it once.
  void deliver(ChunkOutlet& outlet);

 private:
  struct Read {
    std::size_t piece = 0;
    std::uint64_t window_start = 0;  // grows for ever; modulo the window's size it is an offset
    bool arrived = false;
    bool decoded = false;
  };

  void read_ahead();
  Read* claim_next_read();
  MutableBytes record_of(const Read& read) const;
  Read* wait_for_read(std::size_t piece, const ChunkOutlet& outlet);
  std::optional<ChunkOutlet::Slot> wait_for_slot(ChunkOutlet& outlet);
  bool deliver_zeros(Piece piece, ChunkOutlet& outlet);
  bool deliver_data(std::size_t piece, ChunkOutlet& outlet);
  void release(Read& read);

  Pipeline& pipeline_;
  RecordSource& source_;
  const std::vector<Piece> pieces_;
  Mapping window_;  // empty for an immediate source

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Read> reads_;  // those in the window, oldest first
  std::size_t next_piece_ = 0;
  std::uint64_t window_end_ = 0;
  unsigned reads_in_flight_ = 0;
  bool stopping_ = false;
  TaskGroup tasks_;
};

using Consumer = std::function<void(std::uint64_t offset, Bytes bytes)>;

/// Passes the loader's pieces to `consume`, in order and on the calling thread. Each view is valid
/// during that call only.
void load_in_order(StreamLoader& loader, unsigned slots, const Consumer& consume);

}  // namespace ckpt
