#include "core/process/criu_restore.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "core/base/scope_exit.h"
#include "core/process/procfs.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kSmallFileBytes = 256 * kKiB;
constexpr std::size_t kWindowBytes = 64 * kMiB;
constexpr std::size_t kFilesReadAhead = 2;
constexpr std::size_t kPipeBytes = 256 * kKiB;

CriuRun::Options restore_options(const Path& directory, const Manifest& manifest,
                                 const Reattachment& attachments) {
  CriuRun::Options options{CriuRun::Direction::kRestore,
                           directory,
                           {"--restore-detached", "--leave-stopped"},
                           "post-restore",
                           {}};
  if (manifest.shell_job) options.arguments.emplace_back("--shell-job");
  int number = 3;
  for (const auto& [name, fd] : attachments.inherited()) {
    options.arguments.insert(options.arguments.end(),
                             {"--inherit-fd", "fd[" + std::to_string(number) + "]:" + name});
    options.descriptors[number++] = fd;
  }
  return options;
}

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

}  // namespace

CriuRestore::CriuRestore(const CriuProgram& program, const Path& directory, Pipeline& pipeline,
                         Snapshot& snapshot, const Reattachment& attachments)
    : pipeline_(pipeline),
      snapshot_(snapshot),
      criu_(program, restore_options(directory, snapshot.manifest, attachments)) {
  const std::vector<StreamInfo>& streams = snapshot.manifest.streams;
  for (std::uint32_t i = 0; i < streams.size(); ++i) {
    if (streams[i].kind == StreamKind::kCriuFile) files_[streams[i].name].stream = i;
  }
  load_small_files();
  std::size_t started = 0;
  for (auto& [name, file] : files_) {
    if (streams[file.stream].bytes >= kWindowBytes && started++ < kFilesReadAhead) {
      file.loader = start_loading(file.stream);
    }
  }
}

CriuRestore::~CriuRestore() {
  if (succeeded_) return;
  criu_.process().kill();
  kill_descendants();
}

void CriuRestore::load_small_files() {
  std::vector<std::pair<File*, Piece>> pieces;
  for (auto& [name, file] : files_) {
    const std::uint64_t size = snapshot_.manifest.streams[file.stream].bytes;
    if (size > kSmallFileBytes) continue;
    file.content.resize(size);
    for (const Piece& piece :
         resolve_pieces(extents_of_stream(snapshot_.chunks.extents, file.stream), size)) {
      if (piece.extent != nullptr) pieces.emplace_back(&file, piece);
    }
  }
  pipeline_.for_each(pieces.size(), [&](std::size_t i) {
    const auto& [file, piece] = pieces[i];
    const Bytes chunk = pipeline_.read_chunk(*snapshot_.chunks.records, *piece.extent);
    std::memcpy(&file->content[piece.offset], &chunk[piece.skip()], piece.length);
  });
}

std::unique_ptr<StreamLoader> CriuRestore::start_loading(std::uint32_t stream) {
  return std::make_unique<StreamLoader>(
      pipeline_, *snapshot_.chunks.records,
      resolve_pieces(extents_of_stream(snapshot_.chunks.extents, stream),
                     snapshot_.manifest.streams[stream].bytes),
      kWindowBytes);
}

void CriuRestore::serve(const std::string& name) {
  const auto found = files_.find(name);
  criu_.answer(found != files_.end());
  if (found == files_.end()) return;
  File& file = found->second;
  if (!file.loader && snapshot_.manifest.streams[file.stream].bytes > kSmallFileBytes) {
    file.loader = start_loading(file.stream);
  }
  // CRIU copies pages out of their pipe, but splices some other files onwards.
  writers_.start([this, &file, pages = name.starts_with("pages-"), pipe = criu_.take_pipe(),
                  owned = std::move(file.loader), start = Clock::now()]() mutable {
    const UniqueFd closed_on_return = std::move(pipe);
    const std::unique_ptr<StreamLoader> loader = std::move(owned);
    const int fd = closed_on_return.get();
    // CRIU would take a closed pipe for the end of the file.
    ScopeExit stop_criu([criu = criu_pid()] { ::kill(criu, SIGKILL); });
    const bool lend =
        ::fcntl(fd, F_SETPIPE_SZ, kPipeBytes) == static_cast<int>(kPipeBytes) && pages;
    bool open = write_to_pipe(fd, file.content, false);
    if (loader) {
      load_in_order(*loader, std::min(pipeline_.threads() + 1, 8U),
                    [&](Bytes bytes) { open = open && write_to_pipe(fd, bytes, lend); });
    }
    stop_criu.dismiss();
    pipeline_.monitor().trace().request(Stage::kCriu, "file", start,
                                        snapshot_.manifest.streams[file.stream].bytes);
  });
}

void CriuRestore::run(const std::function<void()>& on_built) {
  WaitNotice notice("CRIU to restore the job");
  const auto finish_files = [&] {
    while (!writers_.reap(kPollInterval)) notice.tick();
  };
  for (;;) {
    throw_if_interrupted();
    writers_.reap();
    notice.tick(pipeline_.monitor().gauges().plain_bytes);
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kFile) serve(event.name);
    if (event.kind == CriuRun::Event::Kind::kExit) break;
    if (event.kind == CriuRun::Event::Kind::kHook) {
      on_built();
      criu_.proceed();
    }
  }
  const bool built = criu_.process().wait(kPollInterval) == 0;
  if (!built) kill_descendants();
  // A damaged file is a better explanation than what CRIU made of it.
  finish_files();
  if (!built) throw criu_.failure();
  succeeded_ = true;
}

}  // namespace ckpt
