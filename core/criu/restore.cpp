#include "core/criu/restore.h"

#include <fcntl.h>
#include <linux/keyctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "core/base/scope_exit.h"
#include "core/base/thread_group.h"
#include "core/criu/former_inodes.h"
#include "core/criu/memory_filler.h"
#include "core/criu/mending.h"
#include "core/criu/page_gathering.h"
#include "core/criu/tcp.h"
#include "core/os/host.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kSmallFileBytes = 256 * kKiB;
constexpr std::uint64_t kSmallFilesBytesMax = 256 * kMiB;
constexpr std::uint64_t kDescriptionBytesMax = kGiB;
constexpr std::size_t kWindowBytes = 32 * kMiB;
constexpr std::uint64_t kReadAheadStep = 128 * kKiB;
constexpr unsigned kSlotsMax = 8;
constexpr std::size_t kPipeBytes = 256 * kKiB;

// False if CRIU has closed the pipe, which is for its exit status to explain.
bool write_to_pipe(int pipe, Bytes bytes, bool by_reference) {
  while (!bytes.empty()) {
    // Pages that were lent must be out of the pipe before their buffer is used again. Copying a
    // pipeful after them makes sure of that.
    const iovec lent{const_cast<std::byte*>(bytes.data()),
                     by_reference ? minus_or_zero(bytes.size(), kPipeBytes) : 0};
    const ssize_t count = lent.iov_len > 0 ? ::vmsplice(pipe, &lent, 1, 0)
                                           : ::write(pipe, bytes.data(), bytes.size());
    if (count < 0 && errno == EPIPE) return false;
    if (count < 0 && errno != EINTR) throw os_error("write to CRIU", errno);
    if (count > 0) bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  return true;
}

// With a cold page cache, CRIU would otherwise wait for these pages one after the other.
void start_reading(const Path& path, const std::vector<PageRun>& parts) {
  if (!S_ISREG(stat_of(path).st_mode)) return;
  const UniqueFd file = try_open(path, O_RDONLY | O_NONBLOCK);
  for (const PageRun& part : parts) {
    // The kernel reads no more per call than its read-ahead setting.
    for (std::uint64_t at = 0; file && at < part.bytes; at += kReadAheadStep) {
      ::posix_fadvise(file.get(), static_cast<off_t>(part.offset + at),
                      static_cast<off_t>(std::min(kReadAheadStep, part.bytes - at)),
                      POSIX_FADV_WILLNEED);
    }
  }
}

// A container's IDs have nothing to do with CRIU's, which runs outside it.
PidMap descendants_by_inner_id(bool only_within) {
  PidMap pids;
  for (const pid_t pid : process_tree(::getpid())) {
    if (pid != ::getpid() && !(only_within && share_namespace(pid, ::getpid(), "pid")))
      pids[inner_id(pid)] = pid;
  }
  return pids;
}

void kill_descendants() {
  for (;;) {
    const std::vector<pid_t> tree = process_tree(::getpid());
    if (tree.size() == 1) return;
    for (std::size_t i = 1; i < tree.size(); ++i) ::kill(tree[i], SIGKILL);
    while (::waitpid(-1, nullptr, WNOHANG | __WALL) > 0) {
    }
    std::this_thread::sleep_for(Duration(1));
  }
}

// A job inherits the session keyring of whoever starts CRIU, and with it the use of those keys.
void keep_our_keys_from(const Manifest& manifest) {
  const auto is_ours = [](const ProcessInfo& process) { return process.uid == ::geteuid(); };
  if (!manifest.is_container() && std::ranges::all_of(manifest.processes, is_ours)) return;
  // Where that call is missing or filtered, the job cannot reach any keys either.
  if (::syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, nullptr) < 0 && errno != ENOSYS &&
      errno != EPERM)
    throw os_error("give the job a session keyring", errno);
}

CriuRun::Options options_for(const Path& directory, const CriuRestore::Subject& subject) {
  CriuRun::Options options = restore_options(directory, subject.snapshot.manifest,
                                             subject.stand_ins, subject.container_options);
  if (subject.on_namespaces) options.hooks += ",setup-namespaces";
  if (subject.snapshot.manifest.is_container()) options.hooks += ",post-setup-namespaces";
  return options;
}

// A semaphore. That of GCC 12's library can miss a release.
class Turns {
 public:
  explicit Turns(std::size_t count) : free_(count) {}

  void acquire() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [this] { return free_ > 0; });
    --free_;
  }
  void release() {
    const std::lock_guard lock(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::size_t free_;
};

class StreamedRestore final : public CriuRestore {
 public:
  StreamedRestore(const CriuProgram& program, Pipeline& pipeline, const Path& directory,
                  const Subject& subject);

  ProcessId process() const override { return criu_.id(); }
  void run(const std::function<void(const PidMap&)>& on_built) override;

 private:
  // A member, so that it also runs if the constructor throws.
  struct Teardown {
    ~Teardown();

    CriuRun& criu;
    bool dismissed = false;
  };

  struct Filling {
    std::vector<PageRun>* runs = nullptr;
    std::uint32_t stream = 0;
    std::unique_ptr<StreamLoader> loader;  // if it is being read ahead
  };

  std::vector<Piece> pieces_of(std::uint32_t stream) const;
  PiecesOfFile pieces_by_name() const;
  std::unique_ptr<StreamLoader> start_loading(std::uint32_t stream,
                                              const std::vector<PageRun>& runs,
                                              std::size_t window_bytes) const;
  void load_small_files();
  std::vector<std::byte> start_of(const std::string& name) const;
  void plan_filling(std::size_t read_ahead_bytes);
  void announce_pages_of_criu() const;
  void fill_pages(const PidMap& pids);
  void serve(const std::string& name);
  void send_big_file(int pipe, const std::string& name);

  Pipeline& pipeline_;
  Snapshot& snapshot_;
  const std::function<void(pid_t)> on_namespaces_;
  std::map<std::string, std::uint32_t> streams_;
  CriuFiles small_files_;
  MemoryPlan plan_;
  std::vector<Filling> fillings_;
  RandomState random_;
  FormerInodes former_inodes_;
  // CRIU fills all processes at once, and their memory limit may leave little room for buffers.
  const std::size_t pages_window_bytes_;
  Turns turns_;
  CriuRun criu_;
  TaskGroup file_read_ahead_;
  ThreadGroup writers_;
  Teardown teardown_{criu_};  // last, since the writers end only when their readers have
};

StreamedRestore::StreamedRestore(const CriuProgram& program, Pipeline& pipeline,
                                 const Path& directory, const Subject& subject)
    : pipeline_(pipeline),
      snapshot_(subject.snapshot),
      on_namespaces_(subject.on_namespaces),
      pages_window_bytes_(
          std::clamp(subject.read_ahead_bytes / 8, 2 * kRecordBytesMax, kWindowBytes)),
      turns_(std::max<std::size_t>(subject.read_ahead_bytes / pages_window_bytes_, 1)),
      criu_(program, options_for(directory, subject), subject.namespaces) {
  const std::vector<StreamInfo>& streams = snapshot_.manifest.streams;
  for (std::uint32_t i = 0; i < streams.size(); ++i) {
    if (streams[i].kind == StreamKind::kCriuFile) streams_[streams[i].name] = i;
  }
  load_small_files();
  mend_files(small_files_, snapshot_.manifest, subject.stand_ins);
  forget_modes(small_files_, snapshot_.manifest);
  const Namespaces network = Namespaces::create({.network = subject.network});
  (subject.network ? network : subject.namespaces).run([&] {
    move_sockets(small_files_, subject.addresses);
  });
  former_inodes_ = FormerInodes(
      pipeline_, small_files_, [this](const std::string& name) { return start_of(name); },
      snapshot_.manifest.frozen);
  plan_filling(subject.read_ahead_bytes);
  // A container has its /dev/shm only once CRIU has made the mounts.
  if (!snapshot_.manifest.is_container()) former_inodes_.retire(pipeline_, subject.namespaces);
}

StreamedRestore::Teardown::~Teardown() {
  if (dismissed) return;
  criu.process().kill();
  kill_descendants();
}

std::vector<Piece> StreamedRestore::pieces_of(std::uint32_t stream) const {
  return resolve_pieces(extents_of_stream(snapshot_.chunks.extents, stream),
                        snapshot_.manifest.streams[stream].bytes);
}

PiecesOfFile StreamedRestore::pieces_by_name() const {
  return [this](const std::string& name) {
    return streams_.contains(name) ? pieces_of(streams_.at(name)) : std::vector<Piece>();
  };
}

std::unique_ptr<StreamLoader> StreamedRestore::start_loading(std::uint32_t stream,
                                                             const std::vector<PageRun>& runs,
                                                             std::size_t window_bytes) const {
  return std::make_unique<StreamLoader>(pipeline_, *snapshot_.chunks.records,
                                        pieces_touching(pieces_of(stream), runs), window_bytes);
}

void StreamedRestore::load_small_files() {
  std::vector<std::pair<std::byte*, Piece>> pieces;
  std::uint64_t room = std::min(kSmallFilesBytesMax, spare_memory(::getpid()) / 4);
  for (const auto& [name, stream] : streams_) {
    const std::uint64_t size = snapshot_.manifest.streams[stream].bytes;
    const bool is_read_here = describes_pages(name) || is_mended(name);
    if (!is_read_here && (name.starts_with("pages-") || size > std::min(room, kSmallFileBytes)))
      continue;
    if (size > kDescriptionBytesMax) throw damage(name + " in the snapshot", "it is too big");
    // Mending makes a copy.
    if (size > kSmallFileBytes) require_memory(2 * size, name + " in the snapshot");
    room = minus_or_zero(room, size);

    std::byte* content = (small_files_[name] = std::vector<std::byte>(size)).data();
    for (const Piece& piece : pieces_of(stream)) {
      if (piece.extent != nullptr) pieces.emplace_back(content, piece);
    }
  }
  pipeline_.for_each(pieces.size(), [&](std::size_t i) {
    const auto& [content, piece] = pieces[i];
    const Bytes chunk = pipeline_.read_chunk(*snapshot_.chunks.records, *piece.extent);
    std::memcpy(content + piece.offset, &chunk[piece.skip()], piece.length);
  });
}

std::vector<std::byte> StreamedRestore::start_of(const std::string& name) const {
  if (small_files_.contains(name)) return small_files_.at(name);
  const auto pieces = pieces_by_name()(name);
  if (pieces.empty() || pieces[0].extent == nullptr)
    throw damage(name + " in the snapshot", "it is empty");
  const Bytes start = pipeline_.read_chunk(*snapshot_.chunks.records, *pieces[0].extent)
                          .subspan(pieces[0].skip(), pieces[0].length);
  return {start.begin(), start.end()};
}

void StreamedRestore::plan_filling(std::size_t read_ahead_bytes) {
  plan_ = plan_memory(small_files_, pieces_by_name());
  announce_pages_of_criu();
  for (const auto& file : plan_.file_pages) {
    pipeline_.run(file_read_ahead_, [&file] { start_reading(file.first, file.second); });
  }
  for (auto& [name, plan] : plan_.pages_files) {
    if (plan.by_ckpt.empty()) continue;
    const auto stream = streams_.find(name);
    const PageRun& last = plan.by_ckpt.back();
    if (stream == streams_.end() ||
        last.offset + last.bytes > snapshot_.manifest.streams[stream->second].bytes) {
      throw short_pages_file(name);
    }
    Filling& filling = fillings_.emplace_back(Filling{&plan.by_ckpt, stream->second});
    if (read_ahead_bytes < kRecordBytesMax) continue;
    filling.loader = start_loading(filling.stream, *filling.runs, read_ahead_bytes);
    read_ahead_bytes = minus_or_zero(read_ahead_bytes, filling.loader->window_bytes());
  }
}

// They lie all over their files, and CRIU needs them before any of ours.
void StreamedRestore::announce_pages_of_criu() const {
  std::vector<RecordSource::Detour> detours;
  for (const auto& [name, plan] : plan_.pages_files) {
    if (!streams_.contains(name) || plan.by_ckpt.empty()) continue;
    std::vector<PageRun> own = plan.by_criu;
    std::erase_if(own, [&](const PageRun& run) { return run.file != plan.by_ckpt[0].file; });
    for (const Piece& piece : pieces_touching(pieces_of(streams_.at(name)), own)) {
      if (piece.extent != nullptr)
        detours.push_back({piece.extent->record, !pieces_touching({piece}, plan.by_ckpt).empty()});
    }
  }
  snapshot_.chunks.records->as_stored().expect_detours(detours);
}

void StreamedRestore::send_big_file(int pipe, const std::string& name) {
  // CRIU copies pages out of their pipe, but splices some other files onwards.
  const bool lend = name.starts_with("pages-") &&
                    ::fcntl(pipe, F_SETPIPE_SZ, kPipeBytes) == static_cast<int>(kPipeBytes);
  bool open = true;
  const auto send = [&](std::uint64_t /*offset*/, Bytes bytes) {
    open = open && write_to_pipe(pipe, bytes, lend);
  };
  const unsigned slots = std::min(pipeline_.threads() + 1, kSlotsMax);
  const auto plan = plan_.pages_files.find(name);
  if (plan == plan_.pages_files.end()) {
    return load_in_order(*start_loading(streams_.at(name), {{0, kStreamBytesMax}}, kWindowBytes),
                         slots, send);
  }
  const std::vector<PageRun>& runs = plan->second.by_criu;
  // A process may have to fill shared memory before it reads its own pages, so that waits for none.
  const bool takes_turn = !runs.empty() && runs[0].pid != 0;
  if (takes_turn) turns_.acquire();
  const ScopeExit end_turn([&] {
    if (takes_turn) turns_.release();
  });
  gather_pages(pipeline_, *snapshot_.chunks.records, runs, pieces_by_name(), pages_window_bytes_,
               slots, [&](std::uint64_t address, Bytes pages) {
                 random_.search(address, pages);
                 send(address, pages);
               });
}

void StreamedRestore::serve(const std::string& name) {
  criu_.answer(streams_.contains(name));
  if (!streams_.contains(name)) return;
  writers_.start([this, name, owned = criu_.take_pipe(), start = Clock::now()]() mutable {
    const UniqueFd pipe = std::move(owned);
    // CRIU would take a closed pipe for the end of the file.
    ScopeExit stop_criu([this] { criu_.process().signal(SIGKILL); });
    if (const auto small = small_files_.find(name); small != small_files_.end()) {
      write_to_pipe(pipe.get(), small->second, false);
    } else {
      send_big_file(pipe.get(), name);
    }
    stop_criu.dismiss();
    pipeline_.monitor().trace().request(Stage::kCriu, "file", start,
                                        snapshot_.manifest.streams[streams_.at(name)].bytes);
  });
}

void StreamedRestore::fill_pages(const PidMap& pids) {
  const Clock::time_point start = Clock::now();
  for (const auto& [pid, calls] : plan_.calls) make_memory_calls(pids.at(pid), calls);
  for (Filling& filling : fillings_) {
    if (!filling.loader)
      filling.loader = start_loading(filling.stream, *filling.runs, pages_window_bytes_);
    for (PageRun& run : *filling.runs) run.pid = pids.at(run.pid);
    fill_memory(*std::exchange(filling.loader, nullptr), *filling.runs, random_,
                pipeline_.threads(), pipeline_.cancellation());
  }
  PidMap jobs;  // without CRIU's own
  for (const ProcessInfo& process : snapshot_.manifest.processes) {
    if (const auto pid = pids.find(process.pid); pid != pids.end()) jobs.insert(*pid);
  }
  random_.renew(plan_, jobs);
  pipeline_.monitor().trace().span(Stage::kCriu, "fill memory", start);
}

void StreamedRestore::run(const std::function<void(const PidMap&)>& on_built) {
  WaitNotice notice("CRIU to restore the job");
  const auto finish_files = [&] {
    while (!writers_.reap(kPollInterval)) notice.tick();
  };
  for (;;) {
    pipeline_.cancellation().throw_if_requested();
    writers_.reap();
    notice.tick(pipeline_.monitor().gauges().plain_bytes);
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kFile) serve(event.name);
    if (event.kind == CriuRun::Event::Kind::kExit) break;
    if (event.kind == CriuRun::Event::Kind::kHook && event.name == "setup-namespaces") {
      on_namespaces_(descendants_by_inner_id(true).at(1));
      criu_.proceed();
    } else if (event.kind == CriuRun::Event::Kind::kHook && event.name == "post-setup-namespaces") {
      former_inodes_.retire_in_container(pipeline_, descendants_by_inner_id(true).at(1));
      criu_.proceed();
    } else if (event.kind == CriuRun::Event::Kind::kHook) {
      // The processes wait in CRIU's code, with their mappings in place.
      const PidMap pids = descendants_by_inner_id(snapshot_.manifest.is_container());
      fill_pages(pids);
      on_built(pids);
      criu_.proceed();
    }
  }
  const bool built = criu_.process().wait(kPollInterval) == 0;
  if (!built) kill_descendants();
  // A damaged file is a better explanation than what CRIU made of it.
  finish_files();
  if (!built) throw criu_.failure();
  teardown_.dismissed = true;
}

}  // namespace

std::unique_ptr<CriuRestore> start_streamed_restore(const CriuProgram& program, Pipeline& pipeline,
                                                    const Path& directory,
                                                    const CriuRestore::Subject& subject) {
  keep_our_keys_from(subject.snapshot.manifest);
  return std::make_unique<StreamedRestore>(program, pipeline, directory, subject);
}

}  // namespace ckpt
