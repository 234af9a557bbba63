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

std::uint64_t CriuFileReader::left_bytes_max() {
  return static_cast<std::uint64_t>(pipes_to_spare()) / 2 * kMiB;
}

CriuFileReader::CriuFileReader(Pipeline& pipeline, ChunkStore& store, pid_t root, LateMemory* late)
    : pipeline_(pipeline),
      store_(store),
      root_(root),
      late_(late),
      workers_(late != nullptr ? late->workers() : pipeline),
      waiting_(store),
      spare_pipes_(pipes_to_spare()) {}

CriuFileReader::~CriuFileReader() { closed_ = true; }

void CriuFileReader::throw_if_closed() const {
  if (closed_) throw os_error("read from CRIU", ECANCELED);
}

void CriuFileReader::start(const std::string& name, std::uint32_t stream, UniqueFd pipe) {
  const bool is_kept = !name.starts_with("pages-");
  const bool is_pagemap = name.starts_with("pagemap-");
  // CRIU asks for a pagemap, and next for its pages. By then it has frozen and forked the job.
  const pid_t inner =
      is_pagemap ? static_cast<pid_t>(leading_number(name.substr(name.find('-') + 1)).value_or(0))
                 : latest_process_;
  latest_process_ = is_pagemap ? inner : 0;
  if (files_.empty()) {
    for (const pid_t pid : process_tree(root_)) pids_[inner_id(pid)] = pid;
    if (late_ != nullptr) waiting_.keep_in(late_->room_for_copies());
  }
  File& file = files_[stream];
  file.stream = stream;
  const bool has_fork = !is_kept && late_ != nullptr && late_->has_fork(inner);
  if (has_fork) forked_files_[inner] = {stream, &file.chunks};
  {
    const std::lock_guard lock(mutex_);
    files_to_keep_ += is_kept ? 1 : 0;
  }
  readers_.start([this, name, &file, inner, is_pagemap, has_fork,
                  kept = is_kept ? &kept_[name] : nullptr, owned = std::move(pipe),
                  start = Clock::now()]() mutable {
    const UniqueFd from = std::move(owned);
    widen(from.get());
    if (kept == nullptr) {
      copy_pages(from.get(), file, name, has_fork);
    } else if (is_pagemap) {
      copy_pagemap(from.get(), file, inner, *kept);
      count_down();
    } else {
      copy_and_keep(from.get(), file, *kept, name.starts_with("ghost-") ? 1 : kStreamBytesMax);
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
  if (done && late_ == nullptr) waiting_.flush(pipeline_);
  return done;
}

// The forks first, since the job's writes cost it time and memory while they last.
void CriuFileReader::store_late() {
  late_->store_forked_pages(store_, forked_files_);
  waiting_.flush(pipeline_);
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

void CriuFileReader::submit(const Part& part, File& file, std::uint64_t shift,
                            CommonPages::Match match) {
  wait_for_room();
  const Chunk place{file.stream, std::exchange(file.size, file.size + part.bytes) + shift,
                    file.chunks.fetch_add(match.writes())};
  workers_.run(chunks_, [this, part, place, match = std::move(match)] {
    const auto read = [&](MutableBytes into) { read_up_to(part.pipe->get(), into, "from CRIU"); };
    waiting_.put(place, part.bytes, read, match);
  });
}

void CriuFileReader::put_kept(File& file, Bytes bytes) {
  waiting_.put({file.stream, std::exchange(file.size, file.size + bytes.size()), file.chunks++},
               bytes.size(), [&](MutableBytes into) { std::ranges::copy(bytes, into.begin()); });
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
    put_kept(file, bytes);
  }
}

void CriuFileReader::copy_pagemap(int pipe, File& file, pid_t inner, std::vector<std::byte>& kept) {
  for (Part part; (part = take_part(pipe)).bytes > 0;) {
    kept.resize(kept.size() + part.bytes);
    read_up_to(part.pipe->get(), MutableBytes(kept).last(part.bytes), "from CRIU");
  }
  PageCuts found = cuts_by_address(kept).value_or(PageCuts());
  Cuts cuts{pids_.size() > 1 && pids_.contains(inner) ? pids_.at(inner) : 0,
            std::move(found.windows)};
  for (const PageWindow& window : cuts.windows) cuts.offsets.push_back(window.offset);
  if (late_ != nullptr && late_->has_fork(inner))
    cuts.forked_bytes = late_->add_forked_pages(inner, kept, cuts.offsets);
  if (!found.pages_file.empty()) {
    const std::lock_guard lock(mutex_);
    cuts_[found.pages_file] = std::move(cuts);
    progress_.notify_all();
  }
  for (std::size_t at = 0; at < kept.size(); at += kChunkBytesMax)
    put_kept(file, Bytes(kept).subspan(at, std::min(kChunkBytesMax, kept.size() - at)));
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
// references and no copies. Those that there is no pipe for go uncut, unless their place depends on
// a fork's pages.
void CriuFileReader::copy_pages(int pipe, File& file, const std::string& name, bool has_fork) {
  std::deque<Part> waiting;
  const auto pop = [&] {
    waiting.pop_front();
    ++spare_pipes_;
  };
  for (Part part; (part = take_part(pipe)).bytes > 0;) {
    waiting.push_back(part);
    if (--spare_pipes_ >= 0 || has_fork) continue;
    submit(waiting.front(), file);
    pop();
  }
  if (waiting.empty() && !has_fork) return;
  const auto [process, windows, offsets, forked_bytes] = wait_for_cuts(name);
  if (has_fork != (forked_bytes > 0)) throw std::logic_error("a fork's pages have no file");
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
    if (cut == windows.begin()) {
      submit(part, file);
      continue;
    }
    const PageWindow& window = *(cut - 1);
    const bool is_whole = window.offset == file.size && window.pages.count() * kPageBytes == bytes;
    submit(part, file, offsets[cut - windows.begin() - 1] - window.offset,
           is_whole && process != 0
               ? common_pages_.find(process, window, CommonPages::shared_frames)
               : CommonPages::Match());
  }
  file.size += forked_bytes;
}

}  // namespace ckpt
