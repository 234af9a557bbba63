#include "core/criu/files.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>

#include <cerrno>

#include "core/base/wait.h"
#include "core/os/subprocess.h"

namespace ckpt {

namespace {

// Past 1 MiB this needs CAP_SYS_RESOURCE. A narrower pipe only makes for smaller chunks.
void widen(int pipe) {
  if (::fcntl(pipe, F_SETPIPE_SZ, kChunkBytesMax) < 0) ::fcntl(pipe, F_SETPIPE_SZ, kMiB);
}

Pipe make_wide_pipe() {
  Pipe pipe = make_pipe();
  widen(pipe.write_end.get());
  return pipe;
}

std::int64_t pipes_to_spare() {
  constexpr rlim_t kPipesMax = 32768;  // each takes 10 to 20 KiB of the kernel's memory
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<std::int64_t>(std::min(kPipesMax, limit.rlim_cur / 2));
}

}  // namespace

CriuFileReader::CriuFileReader(Pipeline& pipeline, ChunkStore& store, pid_t root)
    : pipeline_(pipeline), store_(store), spare_pipes_(pipes_to_spare()), common_pages_(root) {}

CriuFileReader::~CriuFileReader() { closed_ = true; }

void CriuFileReader::throw_if_closed() const {
  if (closed_) throw os_error("read from CRIU", ECANCELED);
}

void CriuFileReader::start(const std::string& name, std::uint32_t stream, UniqueFd pipe) {
  const bool is_kept = !name.starts_with("pages-");
  {
    const std::lock_guard lock(mutex_);
    files_to_keep_ += is_kept ? 1 : 0;
  }
  readers_.start([this, name, &file = files_[stream] = {stream},
                  kept = is_kept ? &kept_[name] : nullptr, owned = std::move(pipe),
                  start = Clock::now()]() mutable {
    const UniqueFd from = std::move(owned);
    widen(from.get());
    if (kept == nullptr) {
      copy_pages(from.get(), file, name);
    } else {
      copy_and_keep(from.get(), file, *kept, name.starts_with("ghost-") ? 1 : kStreamBytesMax);
      if (name.starts_with("pagemap-")) note_cuts(name, *kept);
      count_down();
    }
    pipeline_.monitor().trace().request(Stage::kCriu, "file", start, file.size);
  });
}

void CriuFileReader::count_down() {
  const std::lock_guard lock(mutex_);
  --files_to_keep_;
  progress_.notify_all();
}

bool CriuFileReader::has_kept_all() {
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, kPollInterval, [&] { return files_to_keep_ == 0; });
}

bool CriuFileReader::finish() {
  const bool done = readers_.reap(kPollInterval) && chunks_.wait_briefly();
  chunks_.throw_if_failed();
  return done;
}

// By reference. Returns less than `bytes_max` if `to` is full or `from` has ended.
std::size_t CriuFileReader::move_bytes(int from, int to, std::size_t bytes_max) const {
  std::size_t moved = 0;
  while (moved < bytes_max) {
    throw_if_closed();
    const ssize_t count =
        ::splice(from, nullptr, to, nullptr, bytes_max - moved, SPLICE_F_NONBLOCK);
    if (count == 0) break;
    if (count > 0) {
      moved += static_cast<std::size_t>(count);
      continue;
    }
    if (errno != EAGAIN && errno != EINTR) throw os_error("read from CRIU", errno);
    pollfd room{to, POLLOUT, 0};
    if (::poll(&room, 1, 0) == 0) break;
    wait_readable(from, kPollInterval);
  }
  return moved;
}

// Copying out of one pipe is serial, so each chunk moves to a pipe of its own for a worker to read.
CriuFileReader::Part CriuFileReader::take_part(int pipe) const {
  Pipe part = make_wide_pipe();
  const std::size_t bytes = move_bytes(pipe, part.write_end.get(), kChunkBytesMax);
  return {std::make_shared<UniqueFd>(std::move(part.read_end)), bytes};
}

void CriuFileReader::wait_for_room() {
  while (!chunks_.wait_briefly(std::size_t{2} * pipeline_.threads())) throw_if_closed();
}

void CriuFileReader::submit(Part part, File& file, CommonPages::Original* original) {
  wait_for_room();
  const Chunk chunk{file.stream, std::exchange(file.size, file.size + part.bytes), file.chunks++};
  pipeline_.run(chunks_, [this, part = std::move(part), chunk, original] {
    const MutableBytes bytes = scratch_chunk().first(part.bytes);
    read_up_to(part.pipe->get(), bytes, "from CRIU");
    const RecordHeader header = store_.store({chunk.stream, chunk.offset, chunk.sequence, bytes});
    if (original != nullptr) original->stored.set_value(header);
  });
}

// Of two writes to the same place in a stream, the later counts.
void CriuFileReader::submit_window(const Part& part, File& file, pid_t process,
                                   const PageWindow& window) {
  const CommonPages::Match match = common_pages_.find(process, window);
  if (match.original == nullptr || match.is_first) return submit(part, file, match.original);
  while (!is_ready(match.original->header, kPollInterval)) {
    throw_if_closed();
    chunks_.throw_if_failed();
  }
  wait_for_room();
  RecordHeader header = match.original->header.get();
  header.stream = file.stream;
  header.offset = std::exchange(file.size, file.size + part.bytes);
  header.sequence = std::exchange(file.chunks, file.chunks + 1 + match.differences.size());
  store_.submit_known(header, nullptr);
  if (match.differences.empty()) return;
  pipeline_.run(chunks_, [this, part, header, differences = match.differences] {
    const MutableBytes bytes = scratch_chunk().first(differences.back().end);
    read_up_to(part.pipe->get(), bytes, "from CRIU");
    std::uint64_t sequence = header.sequence;
    for (const AddressRange& range : differences) {
      store_.store({header.stream, header.offset + range.begin, ++sequence,
                    bytes.subspan(range.begin, range.bytes())});
    }
  });
}

void CriuFileReader::copy_and_keep(int pipe, File& file, std::vector<std::byte>& kept,
                                   std::size_t bytes_max) {
  for (Part part; (part = take_part(pipe)).bytes > 0;) {
    if (kept.size() >= bytes_max) {
      submit(part, file);
      continue;
    }
    kept.resize(kept.size() + part.bytes);
    const MutableBytes bytes = MutableBytes(kept).last(part.bytes);
    read_up_to(part.pipe->get(), bytes, "from CRIU");
    store_.store({file.stream, file.size, file.chunks++, bytes});
    file.size += part.bytes;
  }
}

void CriuFileReader::note_cuts(const std::string& name, Bytes pagemap) {
  std::optional<PageCuts> cuts = cuts_by_address(pagemap);
  const auto pid = static_cast<pid_t>(leading_number(name.substr(name.find('-') + 1)).value_or(0));
  const std::lock_guard lock(mutex_);
  if (cuts) cuts_[cuts->pages_file] = {pid, std::move(cuts->windows)};
}

CriuFileReader::Cuts CriuFileReader::wait_for_cuts(const std::string& name) {
  std::unique_lock lock(mutex_);
  while (!progress_.wait_for(lock, kPollInterval,
                             [&] { return cuts_.contains(name) || files_to_keep_ == 0; })) {
    throw_if_closed();
  }
  return std::move(cuts_[name]);
}

// CRIU tells the pages' addresses only after the pages. Until then they wait in pipes, which hold
// references and no copies. Those that there is no pipe for go uncut.
void CriuFileReader::copy_pages(int pipe, File& file, const std::string& name) {
  std::deque<Part> waiting;
  const auto pop = [&] {
    waiting.pop_front();
    ++spare_pipes_;
  };
  for (Part part; (part = take_part(pipe)).bytes > 0;) {
    waiting.push_back(part);
    if (--spare_pipes_ >= 0) continue;
    submit(waiting.front(), file);
    pop();
  }
  if (waiting.empty()) return;
  const auto [process, windows] = wait_for_cuts(name);
  while (!waiting.empty()) {
    const auto cut = std::ranges::upper_bound(windows, file.size, {}, &PageWindow::offset);
    const std::size_t wanted =
        std::min(cut != windows.end() ? cut->offset - file.size : kMiB, kMiB);
    Pipe chunk = make_wide_pipe();
    std::size_t bytes = 0;
    while (bytes < wanted && !waiting.empty()) {
      Part& part = waiting.front();
      const std::size_t moved =
          move_bytes(part.pipe->get(), chunk.write_end.get(), std::min(wanted - bytes, part.bytes));
      bytes += moved;
      part.bytes -= moved;
      if (part.bytes > 0) break;
      pop();
    }
    const Part part{std::make_shared<UniqueFd>(std::move(chunk.read_end)), bytes};
    const bool is_whole = cut != windows.begin() && (cut - 1)->offset == file.size &&
                          (cut - 1)->pages.count() * kPageBytes == bytes;
    is_whole ? submit_window(part, file, process, *(cut - 1)) : submit(part, file);
  }
}

}  // namespace ckpt
