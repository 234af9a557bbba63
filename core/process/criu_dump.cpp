#include "core/process/criu_dump.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/scope_exit.h"
#include "core/process/attachments.h"

namespace ckpt {
namespace {

// More than the files that CRIU keeps open at once, each of which may hold a buffer half full.
constexpr std::size_t kBuffers = 48;
constexpr std::size_t kSmallFileBytes = 64 * kKiB;

CriuRun::Options dump_options(const Path& directory, pid_t root, bool shell_job,
                              const std::vector<Attachment>& attachments) {
  std::vector<std::string> arguments = {"--tree",           std::to_string(root), "--leave-running",
                                        "--skip-in-flight", "--ghost-limit",      "1G"};
  if (shell_job) arguments.emplace_back("--shell-job");
  for (const std::string& name : external_resources(attachments)) {
    arguments.insert(arguments.end(), {"--external", name});
  }
  return {CriuRun::Direction::kDump, directory, arguments, "pre-dump,post-dump", {}};
}

}  // namespace

CriuDump::CriuDump(const CriuProgram& program, const Path& directory, pid_t root, bool shell_job,
                   const std::vector<Attachment>& attachments)
    : criu_(program, dump_options(directory, root, shell_job, attachments)),
      buffers_(kBuffers, kChunkBytesMax) {}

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

void CriuDump::capture(ChunkStore& store, Monitor& monitor, std::vector<StreamInfo>& streams) {
  wait_until_ready();
  criu_.proceed();
  ScopeExit cancel([this] {
    cancelled_ = true;
    readers_.abandon();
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
    readers_.start([this, &store, &monitor, stream, &size = sizes_.emplace_back(),
                    pipe = criu_.take_pipe(), start = Clock::now()]() mutable {
      copy_file(std::move(pipe), stream, store, size);
      monitor.trace().request(Stage::kCriu, "file", start, size);
    });
  }
  cancel.dismiss();
  // Had CRIU died, the job would have run while its pages were being read.
  if (criu_.process().wait(Duration(0))) throw criu_.failure();
  for (std::size_t i = 0; i < sizes_.size(); ++i) streams[first + i].bytes = sizes_[i];
}

std::size_t CriuDump::read_chunk(int pipe, MutableBytes into) const {
  std::size_t filled = 0;
  while (filled < into.size()) {
    if (cancelled_) throw os_error("read from CRIU", ECANCELED);
    const ssize_t count = ::read(pipe, into.data() + filled, into.size() - filled);
    if (count == 0) break;
    if (count > 0) filled += static_cast<std::size_t>(count);
    if (count < 0 && errno != EAGAIN && errno != EINTR) throw os_error("read from CRIU", errno);
    if (count < 0) wait_readable(pipe, kPollInterval);
  }
  return filled;
}

void CriuDump::copy_file(UniqueFd pipe, std::uint32_t stream, ChunkStore& store,
                         std::uint64_t& size) {
  ::fcntl(pipe.get(), F_SETFL, O_NONBLOCK);
  for (std::uint64_t sequence = 0;; ++sequence) {
    // Most files are tiny, and many are open at once: they do without the pool.
    const std::size_t capacity = sequence == 0 ? kSmallFileBytes : kChunkBytesMax;
    BufferPool::Buffer buffer;
    if (sequence == 0) {
      const auto small = std::make_shared<std::array<std::byte, kSmallFileBytes>>();
      buffer = {small, small->data()};
    } else {
      buffer = buffers_.acquire();
    }
    if (sequence == 1) ::fcntl(pipe.get(), F_SETPIPE_SZ, kMiB);

    const std::size_t length = read_chunk(pipe.get(), {buffer.get(), capacity});
    if (length == 0) return;
    const Chunk chunk{stream, size, sequence, {buffer.get(), length}};
    size += length;
    chunks_.start();
    store.submit(chunk, [this, holder = std::make_shared<BufferPool::Buffer>(std::move(buffer))](
                            bool /*written*/) {
      holder->reset();
      chunks_.finish();
    });
    if (length < capacity) return;
  }
}

void CriuDump::release() {
  criu_.proceed();
  WaitNotice notice("CRIU to let go of the job");
  while (!criu_.process().wait(kPollInterval)) notice.tick();
  if (criu_.process().wait(Duration(0)) != 0) throw criu_.failure();
}

}  // namespace ckpt
