#include "core/criu/memory_filler.h"

#include <fmt/core.h>

#include "core/os/memory_reader.h"
#include "core/os/remote_memory.h"
#include "core/os/tracee.h"
#include "core/probe/borrowed_thread.h"

namespace ckpt {
namespace {

void write_differing_pages(pid_t pid, std::uint64_t address, Bytes pages) {
  std::vector<std::byte> present(pages.size());
  if (!MemoryReader(pid).read(address, present)) return write_remote(pid, address, pages);
  const auto differs = [&](std::size_t at) {
    return std::memcmp(&pages[at], &present[at], std::min(kPageBytes, pages.size() - at)) != 0;
  };
  for (std::size_t begin = 0, end = 0; begin < pages.size(); begin = end += kPageBytes) {
    while (end < pages.size() && differs(end)) end = std::min(end + kPageBytes, pages.size());
    if (end > begin) write_remote(pid, address + begin, pages.subspan(begin, end - begin));
  }
}

class ProcessOutlet final : public ChunkOutlet {
 public:
  ProcessOutlet(const std::vector<PageRun>& runs, RandomState& random, unsigned slots,
                const Cancellation& cancellation)
      : runs_(runs),
        random_(random),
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
        const Bytes pages = chunk.subspan(piece.skip() + (run.offset - piece.offset), run.bytes);
        if (piece.extent != nullptr) random_.search(run.address, pages);
        (run.replaces ? write_differing_pages : write_remote)(run.pid, run.address, pages);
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
  RandomState& random_;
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

void fill_memory(StreamLoader& loader, const std::vector<PageRun>& runs, RandomState& random,
                 unsigned threads, const Cancellation& cancellation) {
  ProcessOutlet outlet(runs, random, threads + 2, cancellation);
  loader.deliver(outlet);
  outlet.throw_if_incomplete();
}

void make_memory_calls(pid_t pid, const std::vector<MemoryCall>& calls) {
  const Tracee tracee(pid, Tracee::Fate::kDiesWithUs);
  probe::BorrowedThread thread(pid, probe::find_system_call(pid));
  for (const MemoryCall& call : calls) {
    const long result = thread.call(call.number, {call.address, call.bytes, call.argument});
    if (result < 0)
      throw os_error(fmt::format("give process {} its mappings", pid), static_cast<int>(-result));
  }
}

}  // namespace ckpt
