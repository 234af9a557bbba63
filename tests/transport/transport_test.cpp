#include <gmock/gmock.h>
#include <sys/socket.h>

#include "core/store/snapshot_ref.h"
#include "io/local_storage.h"
#include "tests/support/loopback_server.h"
#include "tests/support/streams.h"
#include "transport/tcp/client.h"
#include "transport/tcp/remote_peer.h"

namespace ckpt {

namespace {

using testing::HasSubstr;

TEST(Frame, NoticesEveryFlippedByteOfItsHeader) {
  const FrameHeader header = make_frame_header(text_bytes("{}"), text_bytes("body"), false);
  EXPECT_TRUE(is_valid(header));
  for (std::size_t i = 0; i < sizeof header; ++i) {
    FrameHeader flipped = header;
    std::as_writable_bytes(std::span(&flipped, 1))[i] ^= std::byte{1};
    EXPECT_FALSE(is_valid(flipped)) << i;
  }
  EXPECT_FALSE(is_valid(make_frame_header(Data(kHeadBytesMax + 1), {}, true)));
}

class SocketStream final : public ByteStream {
 public:
  explicit SocketStream(int fd) : fd_(fd) {}
  std::size_t read_some(MutableBytes into) override {
    return std::max<ssize_t>(::read(fd_.get(), into.data(), into.size()), 0);
  }
  void write(std::span<const Bytes> parts) override {
    for (const Bytes part : parts) {
      write_all(fd_.get(), part, "a socket");
      written += part.size();
    }
  }
  std::size_t written = 0;

 private:
  UniqueFd fd_;
};

// Sends 40 records, and returns how many bytes that took.
std::size_t send_over_tls(std::uint64_t records_per_key) {
  std::array<int, 2> ends{};
  EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  SocketStream near(ends[0]);
  SocketStream far(ends[1]);
  const TlsContext sender(Key{1}, records_per_key);
  const TlsContext receiver(Key{1});
  auto accepted = std::async(std::launch::async,
                             [&] { return receiver.secure(far, TlsContext::Role::kServer); });
  const auto client = sender.secure(near, TlsContext::Role::kClient);
  const auto server = accepted.get();
  near.written = 0;
  for (int i = 0; i < 40; ++i) {
    client->write(std::array{bytes_of(i)});
    std::array<std::byte, sizeof i> received{};
    server->read_some(received);
    EXPECT_EQ(load<int>(received), i);
  }
  return near.written;
}

TEST(Tls, RenewsItsKeyAndTheOtherEndFollows) {
  constexpr std::size_t kKeyUpdateBytes = 27;
  EXPECT_EQ(send_over_tls(10), send_over_tls(TlsContext::kRecordsPerKey) + 3 * kKeyUpdateBytes);
}

TEST(Protocol, HeadsStayAsTheyAre) {
  const char* head =
      R"({"verb":"get","name":"snap","location":{"pack":1,"bytes":4096,"offset":8192}})";
  EXPECT_EQ(to_head(Request{.verb = Verb::kGet, .name = "snap", .location = {1, 4096, 8192}}),
            head);
  EXPECT_EQ(to_head(parse_request(head).value()), head);
  EXPECT_TRUE(parse_request(R"({"verb":"open","from a later release":1})"));
  EXPECT_FALSE(parse_request(R"({"verb":"teleport"})"));
}

TEST(Protocol, ReadsHostsAndPorts) {
  for (const char* text : {"node-2:7070", "10.0.0.1:1", "[fd00::1]:65535"}) {
    EXPECT_EQ(parse_host_and_port(text).value().name(), std::string("tcp://") + text);
  }
  for (const char* text : {"node", "node:", "node:65536", "node:80x", "fd00::1:80"}) {
    EXPECT_FALSE(parse_host_and_port(text)) << text;
  }
}

class ServerTest : public PipelineTest {
 protected:
  Manifest save(Repository& peer, const std::string& name) {
    const auto sink = peer.create(name, {});
    Manifest manifest{.processes = {{.pid = 1}}, .streams = {{.bytes = mixed_stream().size()}}};
    sink->commit(manifest, store_all(*sink, mixed_stream(), 20'000));
    return manifest;
  }

  Scratch scratch_;
  LocalStorage storage_{IoMode::kSync, monitor_, {}};
  std::optional<LoopbackServer> server_{std::in_place, storage_, scratch_ / "store",
                                        scratch_ / "key"};
  PeerAddress address_ = server_->address();
};

TEST_F(ServerTest, AStreamGoesThereAndBackAndTheSecondTimeIsNotSent) {
  const Data& stream = mixed_stream();
  const auto peer = make_remote_peer(address_, pipeline_, Duration(5000)).snapshots;
  for (const char* name : {"first", "second"}) {
    monitor_.gauges().sent_bytes = 0;
    const SnapshotRef there{peer, name};
    const auto sink = there.create({});
    Manifest manifest{.processes = {{.pid = 1}}, .streams = {{.bytes = stream.size()}}};
    sink->commit(manifest, store_all(*sink, stream));
    Snapshot snapshot = there.open(Trust::kMustBeOurs);
    EXPECT_EQ(snapshot.manifest, manifest);
    EXPECT_TRUE(load_all(*snapshot.chunks.records, snapshot.chunks.extents, stream.size()) ==
                stream);
  }
  EXPECT_LT(monitor_.gauges().sent_bytes, stream.size() / 50);
}

TEST_F(ServerTest, RefusesWhatNoClientOfOursWouldSend) {
  Client client({address_, 1, Duration(5000)}, monitor_);
  const auto failure = [&](const Request& request, Bytes body = {}) {
    return failure_of([&] { client.call({request, body}); });
  };
  const std::string id = random_id();
  EXPECT_THAT(failure({.verb = Verb::kBegin, .name = "a", .id = "../../x"}), HasSubstr("ID"));
  EXPECT_THAT(failure({.verb = Verb::kPut, .id = id}), HasSubstr("no longer has"));
  EXPECT_EQ(failure({.verb = Verb::kBegin, .name = "a", .id = id}), "");
  EXPECT_THAT(failure({.verb = Verb::kPut, .id = id}, Data(3 * kMiB)),
              HasSubstr("fails its check"));
  EXPECT_THAT(failure({.verb = Verb::kPutIndex, .id = id, .offset = 8}), HasSubstr("out of order"));
  EXPECT_THAT(failure({.verb = Verb::kKnown, .id = id, .offset = 8}), HasSubstr("out of range"));
  EXPECT_THAT(failure({.verb = Verb::kDecide, .id = id, .go = true}), HasSubstr("no migrations"));
}

TEST_F(ServerTest, AnUploadAsksOnceForEachContent) {
  const auto peer = make_remote_peer(address_, pipeline_, Duration(5000)).snapshots;
  save(*peer, "first");
  std::vector<Extent> extents = peer->open("first", Trust::kMustBeOurs).chunks.extents;
  std::erase_if(extents, [](const Extent& extent) { return extent.is_zero(); });
  const auto sink = peer->create("second", {});
  for (const Extent& extent : extents) sink->look_ahead(extent.hash, extent.length);
  for (const Extent& extent : extents) EXPECT_TRUE(sink->reuse(extent.hash, extent.length));
  const std::uint64_t sent = monitor_.gauges().sent_bytes;
  for (const Extent& extent : extents) EXPECT_TRUE(sink->reuse(extent.hash, extent.length));
  EXPECT_EQ(monitor_.gauges().sent_bytes, sent);

  const auto abandoned = peer->create("third", {});
  for (const Extent& extent : extents) abandoned->look_ahead(extent.hash, extent.length);
}

TEST_F(ServerTest, ARepeatedRemovalSucceedsAndSparesANewSnapshot) {
  const auto peer = make_remote_peer(address_, pipeline_, Duration(5000)).snapshots;
  Client client({address_, 1, Duration(5000)}, monitor_);
  const Request removal{.verb = Verb::kRemove, .name = "snap", .id = random_id()};
  save(*peer, "snap");
  client.call({removal});
  EXPECT_THAT(names_in(*peer), testing::IsEmpty());
  save(*peer, "snap");
  client.call({removal});
  EXPECT_THAT(names_in(*peer), testing::ElementsAre("snap"));
}

TEST_F(ServerTest, AServerOfAnotherVersionIsRefusedWithBothVersions) {
  Acceptor acceptor({"127.0.0.1", 0});
  const auto other_server = std::async(std::launch::async, [&] {
    const UniqueFd socket = std::move(acceptor.accept(Duration(5000)).value().socket);
    Greeting theirs;
    EXPECT_EQ(::recv(socket.get(), &theirs, sizeof theirs, MSG_WAITALL), sizeof theirs);
    write_all(socket.get(), bytes_of(Greeting{.version = 1}), "a socket");
  });
  try {
    make_remote_peer(acceptor.address(), pipeline_, Duration(5000)).snapshots->list("");
    ADD_FAILURE() << "the peer was accepted";
  } catch (const Error& error) {
    EXPECT_EQ(error.outcome(), Outcome::kRefused);
    EXPECT_EQ(error.id(), ErrorId::kPeerMismatch);
    EXPECT_THAT(error.what(), HasSubstr("speaks protocol 1, and this ckpt 2"));
    EXPECT_THAT(error.remedy(), HasSubstr("both nodes"));
  }
}

TEST_F(ServerTest, ACancellationEndsTheRetries) {
  Cancellation::Source source;
  Pipeline pipeline(monitor_, 1, source.token());
  const auto peer = make_remote_peer(address_, pipeline, std::chrono::seconds(20)).snapshots;
  peer->list("");
  server_.reset();
  auto failure =
      std::async(std::launch::async, [&] { return failure_of([&] { peer->list(""); }); });
  EXPECT_FALSE(is_ready(failure, Duration(200)));
  source.request();
  EXPECT_TRUE(is_ready(failure, std::chrono::seconds(5)));
  EXPECT_THAT(failure.get(), testing::StartsWith("1: "));
}

}  // namespace

}  // namespace ckpt
