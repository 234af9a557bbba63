#include "transport/tcp/remote_peer.h"

#include <algorithm>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/format/index.h"
#include "core/store/index_buffer.h"
#include "transport/tcp/client.h"
#include "transport/tcp/reuse_queries.h"

namespace ckpt {

namespace {

// One connection's TLS keeps a core busy at each end, and a few more hide a link's latency.
constexpr unsigned kConnectionsMin = 6;
constexpr unsigned kConnectionsMax = 16;

void fetch_in_parts(Client& client, Request request, MutableBytes into) {
  for (const MutableBytes part : batches_of(into, kPartBytes)) {
    client.call({request, {}, part});
    request.offset += part.size();
  }
}

class Upload final : public SnapshotSink {
 public:
  Upload(Client& client, std::string address, Request begin, const Notary* notary)
      : client_(client),
        address_(std::move(address)),
        name_(begin.name),
        queries_(client, id_, 2 * kConnectionsMax, notary) {
    begin.id = id_;
    const Reply reply = client.call({begin}).reply;
    known_.resize(std::min<std::uint64_t>(reply.bytes / sizeof(std::uint64_t), kExtentsMax));
    fetch_in_parts(client, {.verb = Verb::kKnown, .id = id_},
                   std::as_writable_bytes(std::span(known_)));
  }

  ~Upload() override {
    queries_.stop();
    // A paused job must not wait for a lost server a second time.
    if (committed_ || client_.is_lost()) return;
    // If this fails, the server discards an idle upload by itself.
    log::if_fails(log::detail, [this] {
      client_.call(
          {.request = {.verb = Verb::kDiscard, .id = id_}, .retry = Client::RetryPolicy::kOnce});
    });
  }

  void write(Bytes record, Done done) override {
    client_.submit(
        {{.verb = Verb::kPut, .id = id_}, record},
        [done = std::move(done)](const Client::Answer& answer, const std::exception_ptr& failure) {
          done(answer.reply.location, failure);
        });
  }

  bool is_immediate() const override { return false; }
  bool wants_markers() const override { return false; }

  bool may_have(Hash hash) const override {
    return std::binary_search(known_.begin(), known_.end(), hash.low);
  }

  void look_ahead(Hash hash, std::uint32_t length) override {
    if (may_have(hash)) queries_.ask(hash, length);
  }

  std::optional<RecordLocation> reuse(Hash hash, std::uint32_t length) override {
    return may_have(hash) ? queries_.answer(hash, length) : std::nullopt;
  }

  // Asks now for the chunks that will probably be reused, so that no round trip adds to the pause.
  void reserve(std::span<const Extent> likely) {
    for (const Extent& extent : likely) {
      if (!extent.is_zero()) look_ahead(extent.hash, extent.length);
    }
    queries_.wait();
  }

  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    const std::vector<std::byte> index = serialize_index(extents);
    for (std::size_t at = 0; at < index.size(); at += kPartBytes) {
      client_.call({{.verb = Verb::kPutIndex, .id = id_, .offset = at},
                    Bytes(index).subspan(at, std::min(kPartBytes, index.size() - at))});
    }
    manifest.packs.clear();
    describe_index(manifest, id_, index);
    const std::string text = serialize_manifest(manifest);
    const Client::Answer answer =
        client_.call({{.verb = Verb::kCommit, .name = name_, .id = id_}, text_bytes(text)});
    committed_ = true;
    manifest = parse_manifest(text_of(answer.body), address_);
  }

 private:
  Client& client_;
  const std::string address_;
  const std::string name_;
  const std::string id_ = random_id();
  std::vector<std::uint64_t> known_;  // the low halves of the hashes that the server has, ascending
  ReuseQueries queries_;
  bool committed_ = false;
};

class Download final : public RecordSource {
 public:
  Download(Client& client, std::string address, Request request, std::vector<PackInfo> packs)
      : client_(client),
        address_(std::move(address)),
        request_(std::move(request)),
        packs_(std::move(packs)) {}

  void read(RecordLocation location, MutableBytes into, Done done) override {
    Request request = request_;
    request.location = location;
    client_.submit({std::move(request), {}, into},
                   [done = std::move(done)](const Client::Answer& /*answer*/,
                                            const std::exception_ptr& failure) { done(failure); });
  }

  bool is_immediate() const override { return false; }
  std::string pack_name(std::uint32_t pack) const override {
    return address_ + "/" + packs_.at(pack).name;
  }

 private:
  Client& client_;
  const std::string address_;
  const Request request_;
  const std::vector<PackInfo> packs_;
};

class RemotePeer final : public Repository, public MigrationTarget {
 public:
  RemotePeer(const Client::Options& options, Monitor& monitor)
      : name_(options.address.name()),
        cancellation_(options.cancellation),
        client_(options, monitor) {}

  std::string address_of(const std::string& name) const override { return name_ + "/" + name; }

  std::vector<Listing> list(const std::string& prefix) override {
    const Client::Answer answer = client_.call({{.verb = Verb::kList, .name = prefix}});
    std::vector<Listing> listed;
    for (const std::string_view line : split(text_of(answer.body), "\n")) {
      std::optional<Listing> listing = parse_listing(line);
      if (listing && is_snapshot_name(listing->name)) listed.push_back(std::move(*listing));
    }
    return listed;
  }

  // A server hands out only what it would trust itself.
  Snapshot open(const std::string& name, Trust /*trust*/) override {
    const std::string address = address_of(name);
    Snapshot snapshot{
        parse_manifest(text_of(client_.call({{.verb = Verb::kOpen, .name = name}}).body), address),
        {}};
    const Manifest& manifest = snapshot.manifest;
    Request request{.verb = Verb::kGetIndex, .name = name, .hash = manifest.index_hash};
    std::vector<std::byte> index = make_index_buffer(manifest);
    fetch_in_parts(client_, request, index);
    request.verb = Verb::kGet;
    snapshot.chunks = {parse_index(index, manifest, address),
                       std::make_unique<Download>(client_, address, request, manifest.packs)};
    return snapshot;
  }

  DestinationFacts examine(const std::string& name, bool replace) override {
    const Reply reply =
        client_.call({{.verb = Verb::kExamine, .name = name, .replace = replace}}).reply;
    return {reply.blockers, reply.bytes, reply.in_memory};
  }

  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    // A migration's target authenticates every record before the source gives up the job.
    const Notary* notary = options.arriving_bytes > 0 ? nullptr : options.notary;
    auto upload =
        std::make_unique<Upload>(client_, address_of(name),
                                 Request{.verb = Verb::kBegin,
                                         .name = name,
                                         .replace = options.replace,
                                         .unchecked = !options.precopy.empty(),
                                         .arriving_bytes = options.arriving_bytes,
                                         .arriving_gpu_bytes = options.arriving_gpu_bytes},
                                 notary);
    if (!options.precopy.empty()) upload->reserve(precopied_extents(options.precopy));
    return upload;
  }

  void remove(const std::string& name, const std::string& id) override {
    client_.call({{.verb = Verb::kRemove, .name = name, .id = random_id(), .snapshot = id}});
  }

  void sweep() override { client_.call({{.verb = Verb::kSweep}}); }

  std::optional<Note> read_note(const std::string& name) override {
    const Client::Answer answer = client_.call({{.verb = Verb::kReadNote, .name = name}});
    if (answer.reply.version.empty()) return std::nullopt;
    return Note{std::string(text_of(answer.body).substr(0, kNoteBytesMax)), answer.reply.version};
  }

  bool swap_note(const std::string& name, const std::string& version,
                 const std::string& text) override {
    return client_
        .call({{.verb = Verb::kSwapNote, .name = name, .version = version}, text_bytes(text)})
        .reply.is_swapped;
  }

  std::vector<Blocker> check(const Manifest& job, const Arrival& arrival) override {
    Manifest draft = job;
    describe_index(draft, random_id(), {});
    const std::string text = serialize_manifest(draft);
    return client_.call({{.verb = Verb::kCheck, .arrival = arrival}, text_bytes(text)})
        .reply.blockers;
  }

  bool fill(const Arrival& arrival, const Manifest& job, std::span<const Extent> extents) override {
    const std::vector<std::byte> index = serialize_index(extents);
    Manifest draft = job;
    describe_index(draft, random_id(), index);
    const std::string text = serialize_manifest(draft);
    if (text.size() + index.size() > kBodyBytesMax) return false;
    const std::string body = text + std::string(text_of(index));
    return client_
        .call({{.verb = Verb::kFill, .offset = text.size(), .arrival = arrival}, text_bytes(body)})
        .reply.filled;
  }

  void prepare(const Arrival& arrival) override {
    client_.call({{.verb = Verb::kPrepare, .arrival = arrival}});
  }

  Decision decide(const std::string& id, bool go) override {
    return client_
        .call({.request = {.verb = Verb::kDecide, .id = id, .go = go},
               .retry = go ? Client::RetryPolicy::kUntilDeadline : Client::RetryPolicy::kOnce})
        .reply.decision;
  }

  void forget(const std::string& id) override {
    client_.call(
        {.request = {.verb = Verb::kForget, .id = id}, .retry = Client::RetryPolicy::kOnce});
  }

 private:
  std::vector<Extent> precopied_extents(const std::string& precopy) {
    try {
      return open(precopy, Trust::kMustBeOurs).chunks.extents;
    } catch (const Error& error) {
      cancellation_.throw_if_requested();
      log::detail(error.what());  // all is then sent again
      return {};
    }
  }

  const std::string name_;
  const Cancellation cancellation_;
  Client client_;
};

}  // namespace

Peer make_remote_peer(const PeerAddress& address, Pipeline& pipeline, Duration deadline) {
  const unsigned connections = std::clamp(pipeline.threads(), kConnectionsMin, kConnectionsMax);
  const auto peer = std::make_shared<RemotePeer>(
      Client::Options{address, connections, deadline, pipeline.cancellation()}, pipeline.monitor());
  return {peer, peer};
}

}  // namespace ckpt
