#include <gmock/gmock.h>

#include "io/local_storage.h"
#include "tests/support/streams.h"
#include "transport/tcp/client.h"
#include "transport/tcp/remote_peer.h"
#include "transport/tcp/server.h"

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

TEST(Protocol, Version1HeadsStayAsTheyAre) {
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
  ServerTest() {
    generate_key(address_.key_file);
    server_.emplace(address_, service_);
    address_.port = server_->address().port;
    thread_ = std::async(std::launch::async, [this] { server_->run([this] { return !done_; }); });
  }
  ~ServerTest() override { done_ = true; }

  Scratch scratch_;
  PeerAddress address_{"127.0.0.1", 0, scratch_ / "key"};
  LocalStorage storage_{IoMode::kSync, monitor_, {}};
  Service service_{storage_, scratch_ / "store", nullptr};
  std::optional<Server> server_;
  std::atomic<bool> done_ = false;
  std::future<void> thread_;
};

TEST_F(ServerTest, AStreamGoesThereAndBackAndTheSecondTimeIsNotSent) {
  const Data& stream = mixed_stream();
  const auto peer = make_remote_peer(address_, pipeline_, Duration(5000));
  for (const char* name : {"first", "second"}) {
    monitor_.gauges().sent_bytes = 0;
    const auto place = peer->place(name, "");
    const auto sink = place->create(false);
    Manifest manifest{.processes = {{.pid = 1}}, .streams = {{.bytes = stream.size()}}};
    sink->commit(manifest, store_all(*sink, stream));
    Snapshot snapshot = place->open(Trust::kMustBeOurs);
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

}  // namespace

}  // namespace ckpt
