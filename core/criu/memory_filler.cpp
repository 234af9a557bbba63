#include "core/criu/memory_filler.h"

#include "core/os/remote_memory.h"

namespace ckpt {
namespace {

class ProcessOutlet final : public ChunkOutlet {
 public:
  ProcessOutlet(const std::vector<PageRun>& runs, unsigned slots, const Cancellation& cancellation)
      : runs_(runs),
        cancellation_(cancellation),
        memory_(Mapping::anonymous(slots * kChunkBytesMax)) {
    for (std::uint64_t slot = 0; slot < slots; ++slot) free_.push_back(slot);
  }

  std::optional<Slot> reserve() override {
    std::unique_lock lock(mutex_);
    if (!freed_.wait_for(lock, kPollInterval, [this] { return !free_.empty(); })) return {};
    const std::uint64_t slot = free_.back();
    free_.pop_back();
    return Slot{slot, memory_.bytes().subspan(slot * kChunkBytesMax, kChunkBytesMax)};
  }

  void commit(const Slot& slot, const Piece& piece) override {
    // Zeros are written too: a private page of a file starts out with the file's bytes.
    const Bytes chunk = piece.extent != nullptr ? slot.bytes : zero_chunk();
    try {
      for_each_overlap(runs_, piece.offset, piece.length, [&](const PageRun& run) {
        write_remote(run.pid, run.address,
                     chunk.subspan(piece.skip() + (run.offset - piece.offset), run.bytes));
      });
    } catch (...) {
      failure_.fail(std::current_exception());
    }
    const std::lock_guard lock(mutex_);
    free_.push_back(slot.ticket);
    freed_.notify_one();
  }

  bool wants_more() const override { return !failure_.failed() && !cancellation_.is_requested(); }

  void throw_if_incomplete() const {
    failure_.throw_if_failed();
    cancellation_.throw_if_requested();
  }

 private:
  const std::vector<PageRun>& runs_;
  const Cancellation cancellation_;
  Mapping memory_;
  std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<std::uint64_t> free_;
  TaskGroup failure_;
};

}  // namespace

std::vector<Piece> pieces_touching(std::vector<Piece> pieces, const std::vector<PageRun>& runs) {
  std::erase_if(pieces, [&](const Piece& piece) {
    bool touched = false;
    for_each_overlap(runs, piece.offset, piece.length, [&](const PageRun&) { touched = true; });
    return !touched;
  });
  return pieces;
}

void fill_memory(StreamLoader& loader, const std::vector<PageRun>& runs, unsigned threads,
                 const Cancellation& cancellation) {
  ProcessOutlet outlet(runs, threads + 2, cancellation);
  loader.deliver(outlet);
  outlet.throw_if_incomplete();
}

}  // namespace ckpt
