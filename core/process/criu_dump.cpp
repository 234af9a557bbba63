#include "core/process/criu_dump.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/scope_exit.h"
#include "core/process/attachments.h"
#include "core/process/criu_tcp.h"

namespace ckpt {
namespace {

// Past 1 MiB this needs CAP_SYS_RESOURCE. A narrower pipe only makes for smaller chunks.
void widen(int pipe) {
  if (::fcntl(pipe, F_SETPIPE_SZ, kChunkBytesMax) < 0) ::fcntl(pipe, F_SETPIPE_SZ, kMiB);
}

CriuRun::Options dump_options(const Path& directory, const CriuDump::Subject& subject) {
  std::vector<std::string> arguments = {"--tree",
                                        std::to_string(inner_id(subject.root)),
                                        "--leave-running",
                                        "--skip-in-flight",
                                        "--link-remap",
                                        "--ghost-limit",
                                        "1G"};
  if (process_status(subject.root).value_or(ProcessStatus()).session != subject.root) {
    arguments.emplace_back("--shell-job");
  }
  for (const std::string& name : external_resources(subject.attachments)) {
    arguments.insert(arguments.end(), {"--external", name});
  }
  return {CriuRun::Direction::kDump, directory, arguments,
          "pre-dump,post-dump",      {},        subject.keeps_connections};
}

// How much of a file's start ckpt reads itself.
std::size_t bytes_to_keep_of(const std::string& name) {
  if (is_tcp_stream_file(name)) return 4 * kKiB;
  return name == "files.img" ? kStreamBytesMax : 0;
}

}  // namespace

CriuDump::CriuDump(const CriuProgram& program, const Path& directory, const Subject& subject,
                   Pipeline& pipeline)
    : pipeline_(pipeline),
      criu_(program, dump_options(directory, subject), Namespaces::of(subject.root)) {}

// Killing CRIU while it is inside the job can kill the job. Closed pipes make it leave properly.
CriuDump::~CriuDump() {
  cancelled_ = true;
  criu_.hang_up();
  readers_.abandon();
  WaitNotice notice("CRIU to let go of the job");
  while (!criu_.process().wait(kPollInterval)) notice.tick();
}

void CriuDump::wait_until_ready() {
  WaitNotice notice("CRIU to start");
  while (!ready_) {
    throw_if_interrupted();
    notice.tick();
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kExit) throw criu_.failure();
    ready_ = event.kind == CriuRun::Event::Kind::kHook;
  }
}

void CriuDump::capture(ChunkStore& store, std::vector<StreamInfo>& streams) {
  Monitor& monitor = pipeline_.monitor();
  wait_until_ready();
  criu_.proceed();
  ScopeExit cancel([this] {
    cancelled_ = true;
    readers_.abandon();
    chunks_.wait();
  });
  const std::size_t first = streams.size();
  WaitNotice notice("CRIU to dump the job");
  // The pipes refer to the job's live pages, so CRIU stays at its hook until they are empty.
  for (bool dumped = false; !readers_.reap(dumped ? kPollInterval : Duration(0)) || !dumped;) {
    throw_if_interrupted();
    store.throw_if_failed();
    notice.tick(monitor.gauges().plain_bytes);
    if (dumped) continue;
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kExit) throw criu_.failure();
    dumped = event.kind == CriuRun::Event::Kind::kHook;
    if (event.kind != CriuRun::Event::Kind::kFile) continue;
    const auto stream = static_cast<std::uint32_t>(streams.size());
    streams.push_back({StreamKind::kCriuFile, event.name});
    const std::size_t keep = bytes_to_keep_of(event.name);
    readers_.start([this, &store, &monitor, stream, &size = sizes_.emplace_back(), keep,
                    kept = keep > 0 ? &kept_[event.name] : nullptr, pipe = criu_.take_pipe(),
                    start = Clock::now()]() mutable {
      if (kept != nullptr) {
        copy_and_keep(std::move(pipe), stream, store, size, *kept, keep);
      } else {
        copy_file(std::move(pipe), stream, store, size);
      }

      monitor.trace().request(Stage::kCriu, "file", start, size);
    });
  }
  chunks_.wait();
  chunks_.throw_if_failed();
  cancel.dismiss();
  // Had CRIU died, the job would have run while its pages were being read.
  if (criu_.process().wait(Duration(0))) throw criu_.failure();
  for (std::size_t i = 0; i < sizes_.size(); ++i) streams[first + i].bytes = sizes_[i];
  check_inner_connections(kept_);
}

// Moves up to a chunk between pipes, by reference. Returns 0 at the end of the file.
std::size_t CriuDump::move_chunk(int from, int to) const {
  std::size_t moved = 0;
  while (moved < kChunkBytesMax) {
    if (cancelled_) throw os_error("read from CRIU", ECANCELED);
    const ssize_t count =
        ::splice(from, nullptr, to, nullptr, kChunkBytesMax - moved, SPLICE_F_NONBLOCK);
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
void CriuDump::copy_file(UniqueFd pipe, std::uint32_t stream, ChunkStore& store,
                         std::uint64_t& size) {
  widen(pipe.get());
  for (std::uint64_t sequence = 0;; ++sequence) {
    const auto part = std::make_shared<Pipe>(make_pipe());
    widen(part->write_end.get());
    const std::size_t length = move_chunk(pipe.get(), part->write_end.get());
    if (length == 0) return;
    while (!chunks_.wait_briefly(std::size_t{2} * pipeline_.threads())) {
      if (cancelled_) throw os_error("read from CRIU", ECANCELED);
    }
    pipeline_.run(chunks_, [&store, part, stream, offset = size, sequence, length] {
      const MutableBytes bytes = scratch_chunk().first(length);
      read_up_to(part->read_end.get(), bytes, "from CRIU");
      store.store({stream, offset, sequence, bytes});
    });
    size += length;
  }
}

void CriuDump::copy_and_keep(UniqueFd pipe, std::uint32_t stream, ChunkStore& store,
                             std::uint64_t& size, std::vector<std::byte>& kept,
                             std::size_t kept_bytes_max) const {
  const Pipe part = make_pipe();
  std::vector<std::byte> bytes;
  for (std::uint64_t sequence = 0;; ++sequence) {
    bytes.resize(move_chunk(pipe.get(), part.write_end.get()));
    if (bytes.empty()) return;
    read_up_to(part.read_end.get(), bytes, "from CRIU");
    store.store({stream, size, sequence, bytes});
    size += bytes.size();
    if (kept.size() < kept_bytes_max) kept.insert(kept.end(), bytes.begin(), bytes.end());
  }
}

void CriuDump::release() {
  criu_.proceed();
  WaitNotice notice("CRIU to let go of the job");
  while (!criu_.process().wait(kPollInterval)) notice.tick();
  if (criu_.process().wait(Duration(0)) != 0) throw criu_.failure();
}

}  // namespace ckpt
