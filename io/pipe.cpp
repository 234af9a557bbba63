#include "io/pipe.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <map>

#include "core/base/scope_exit.h"
#include "core/format/index.h"
#include "core/pipeline/pipeline.h"
#include "core/store/index_buffer.h"
#include "core/store/location.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

namespace {

constexpr std::string_view kOpening = "ckpt stream 2\r\n\n";
constexpr std::string_view kFormat1Opening = "ckpt stream 1\r\n\n";
constexpr std::uint64_t kPackBytes = 512 * kMiB;

// In the place of the record after the last.
struct Trailer {
  static constexpr std::uint64_t kMagic = 0x31454b43;  // "CKE1"

  std::uint64_t magic = kMagic;
  std::uint64_t manifest_bytes = 0;
  std::array<std::uint64_t, 6> zeros{};
};
static_assert(sizeof(Trailer) == sizeof(RecordHeader));

// The records of a stream count as packs that are filled one after the other.
RecordLocation append_to(std::vector<PackInfo>& packs, std::uint64_t bytes) {
  if (packs.empty() || packs.back().bytes + bytes > kPackBytes) {
    packs.push_back({fmt::format("{:05}.pack", packs.size())});
  }
  return {static_cast<std::uint32_t>(packs.size() - 1), static_cast<std::uint32_t>(bytes),
          std::exchange(packs.back().bytes, packs.back().bytes + bytes)};
}

// False if `patience` runs out.
bool wait_for(int fd, short event, const char* subject, const Cancellation& cancellation,
              std::optional<Duration> patience = std::nullopt) {
  WaitNotice notice(subject);
  for (pollfd watched{fd, event, 0}; !patience || notice.stalled_for() < *patience; notice.tick()) {
    cancellation.throw_if_requested();
    if (::poll(&watched, 1, static_cast<int>(kPollInterval.count())) > 0) return true;
  }
  return false;
}

class PipeSink final : public SnapshotSink {
 public:
  PipeSink(Pipeline& pipeline, std::optional<Duration> patience)
      : pipeline_(pipeline), patience_(patience) {
    // Opened anew, so that not blocking is no concern of others who have the pipe.
    if (std::filesystem::is_fifo("/proc/self/fd/1"))
      pipe_ = try_open("/proc/self/fd/1", O_WRONLY | O_NONBLOCK);
    ::fcntl(pipe_.get(), F_SETPIPE_SZ, kMiB);
    send(text_bytes(kOpening));
  }

  void write(Bytes record, Done done) override {
    // The caller may be the thread that reads the spool, which the job is waiting for.
    writer_.post([this, record, done = std::move(done)] {
      const RecordLocation location = append_to(packs_, record.size());
      done(location, thrown_by([&] { send(record); }));
    });
  }

  bool is_immediate() const override { return false; }
  bool wants_markers() const override { return false; }

  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    const std::vector<std::byte> index = serialize_index(extents);
    manifest.packs = packs_;
    describe_index(manifest, random_id(), index);
    const std::string text = serialize_manifest(manifest);
    send(bytes_of(Trailer{.manifest_bytes = text.size()}));
    send(text_bytes(text));
    send(index);
  }

 private:
  void send(Bytes bytes) {
    const int fd = pipe_ ? pipe_.get() : STDOUT_FILENO;
    while (!bytes.empty()) {
      is_stalled_ = is_stalled_ || !wait_for(fd, POLLOUT, "the reader of standard output",
                                             pipeline_.cancellation(), patience_);
      if (is_stalled_) {
        throw Error(Outcome::kUndone, "the reader of standard output has stopped reading",
                    "See why it is stuck. If it is only slow, raise --peer-timeout.",
                    ErrorId::kPeerUnreachable);
      }
      const ssize_t count = is_socket_ ? ::send(fd, bytes.data(), bytes.size(), MSG_DONTWAIT)
                                       : ::write(fd, bytes.data(), bytes.size());
      if (count < 0 && errno != EAGAIN && errno != EINTR) {
        throw Error(Outcome::kUndone, os_error("write to standard output", errno).what(),
                    "See why the program or file behind it failed.", ErrorId::kIoError);
      }
      const auto sent = static_cast<std::size_t>(std::max<ssize_t>(count, 0));
      pipeline_.monitor().gauges().sent_bytes += sent;
      bytes = bytes.subspan(sent);
    }
  }

  Pipeline& pipeline_;
  const std::optional<Duration> patience_;
  const bool is_socket_ = std::filesystem::is_socket("/proc/self/fd/1");
  bool is_stalled_ = false;
  UniqueFd pipe_;
  std::vector<PackInfo> packs_;
  WorkerPool writer_{1};
};

class PipeReader {
 public:
  PipeReader(Pipeline& pipeline, SnapshotSink& sink) : pipeline_(pipeline), sink_(sink) {}

  Copied run() {
    std::array<std::byte, sizeof(RecordHeader)> start{};
    const Bytes opening = receive(MutableBytes(start).first(kOpening.size()));
    if (!std::ranges::equal(opening, text_bytes(kOpening)) &&
        !std::ranges::equal(opening, text_bytes(kFormat1Opening))) {
      throw damage(kPipeInputName, "it is not what `ckpt copy SRC -` of this release writes");
    }
    while (load<Trailer>(receive(start)).magic != Trailer::kMagic) copy_record(start);
    writes_.wait();
    writes_.throw_if_failed();

    std::string text(std::min(load<Trailer>(start).manifest_bytes, kManifestBytesMax), '\0');
    receive(std::as_writable_bytes(std::span(text)));
    Manifest manifest = parse_manifest(text, kPipeInputName);
    std::vector<std::byte> index = make_index_buffer(manifest);
    std::vector<Extent> extents = parse_index(receive(index), manifest, kPipeInputName);
    for (Extent& extent : extents) {
      if (extent.is_zero()) continue;
      const auto found = received_.find(extent.record);
      if (found == received_.end() || found->second.first != extent.hash) {
        throw damage(kPipeInputName, "a record is missing");
      }
      extent.record = found->second.second;
    }
    sink_.commit(manifest, extents);
    return {manifest, reused_bytes_};
  }

 private:
  MutableBytes receive(MutableBytes into) {
    for (MutableBytes rest = into; !rest.empty();) {
      wait_for(STDIN_FILENO, POLLIN, "standard input", pipeline_.cancellation());
      const ssize_t count = ::read(STDIN_FILENO, rest.data(), rest.size());
      if (count == 0) throw damage(kPipeInputName, "it is cut short");
      if (count < 0 && errno != EAGAIN && errno != EINTR)
        throw os_error("read standard input", errno);
      rest = rest.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    }
    return into;
  }

  void copy_record(Bytes start) {
    writes_.throw_if_failed();
    const std::optional<RecordHeader> header = parse_record_header(start);
    if (!header) throw damage(kPipeInputName, "a record's header fails its check");
    BufferPool::Buffer buffer = pipeline_.records().acquire();
    const MutableBytes record(buffer.get(), header->record_bytes());
    store(record, *header);
    receive(record.subspan(sizeof(RecordHeader)));
    if (!holds_content(record, header->hash, header->length))
      throw damage(kPipeInputName, "a record fails its check");
    auto& [hash, place] = received_[append_to(packs_, record.size())];
    hash = header->hash;
    pipeline_.monitor().gauges().plain_bytes += header->length;
    // Without the key, the sink's copy of an encrypted record cannot be told from a forged one.
    if (const auto existing = header->encoding == Encoding::kEncrypted
                                  ? std::nullopt
                                  : sink_.reuse(header->hash, header->length)) {
      place = *existing;
      reused_bytes_ += header->length;
      return;
    }
    writes_.start();
    sink_.write(record, [this, &place = place, buffer = std::move(buffer)](
                            RecordLocation location, const std::exception_ptr& failure) mutable {
      place = location;
      buffer.reset();
      writes_.finish(failure);
    });
  }

  Pipeline& pipeline_;
  SnapshotSink& sink_;
  std::vector<PackInfo> packs_;
  std::map<RecordLocation, std::pair<Hash, RecordLocation>> received_;  // by place in the stream
  std::uint64_t reused_bytes_ = 0;
  TaskGroup writes_;
};

Error keeps_no_snapshots() {
  return {Outcome::kUsage, "a pipe holds no more than one snapshot, and keeps none",
          "Give a directory, a server or a bucket."};
}

class PipeRepository final : public Repository {
 public:
  PipeRepository(std::shared_ptr<Repository> landing, Pipeline& pipeline,
                 std::optional<Duration> patience)
      : landing_(std::move(landing)), pipeline_(pipeline), patience_(patience) {}

  std::string address_of(const std::string& /*name*/) const override { return kPipeAddress; }
  std::vector<Listing> list(const std::string& /*prefix*/) override { throw keeps_no_snapshots(); }
  void remove(const std::string& /*name*/, const std::string& /*id*/) override {
    throw keeps_no_snapshots();
  }
  void sweep() override { throw keeps_no_snapshots(); }

  DestinationFacts examine(const std::string& /*name*/, bool /*replace*/) override {
    DestinationFacts facts{.free_bytes = kStreamBytesMax};
    if (::isatty(STDOUT_FILENO) != 0) {
      facts.blockers.push_back(
          {0, "standard output is a terminal", "Send it to a pipe or a file.", ErrorId::kBadPath});
    }
    return facts;
  }

  std::unique_ptr<SnapshotSink> create(const std::string& /*name*/,
                                       const CreateOptions& /*options*/) override {
    return std::make_unique<PipeSink>(pipeline_, patience_);
  }

  Snapshot open(const std::string& /*name*/, Trust trust) override {
    const SnapshotRef landed{landing_, "ckpt-" + random_id()};
    const ScopeExit tidy([directory = landed.directory().value()] { remove_tree(directory); });
    relay_to(*landed.create({}));
    return landed.open(trust);
  }

  Relay relay() override { return std::bind_front(&PipeRepository::relay_to, this); }

 private:
  Copied relay_to(SnapshotSink& sink) {
    if (::isatty(STDIN_FILENO) != 0) {
      throw Error(Outcome::kRefused, "standard input is a terminal", "Send a snapshot there.",
                  ErrorId::kBadPath);
    }
    ::fcntl(STDIN_FILENO, F_SETPIPE_SZ, kMiB);
    return PipeReader(pipeline_, sink).run();
  }

  const std::shared_ptr<Repository> landing_;
  Pipeline& pipeline_;
  const std::optional<Duration> patience_;
};

}  // namespace

std::shared_ptr<Repository> pipe_repository(std::shared_ptr<Repository> landing, Pipeline& pipeline,
                                            std::optional<Duration> patience) {
  return std::make_shared<PipeRepository>(std::move(landing), pipeline, patience);
}

}  // namespace ckpt
