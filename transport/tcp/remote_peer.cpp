#include "transport/tcp/remote_peer.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/base/log.h"
#include "core/format/index.h"
#include "transport/tcp/client.h"

namespace ckpt {

namespace {

// One connection's TLS keeps a core busy at each end, and a few more hide a link's latency.
constexpr unsigned kConnectionsMin = 6;
constexpr unsigned kConnectionsMax = 16;

std::string as_text(const std::vector<std::byte>& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

void fetch_in_parts(Client& client, Request request, MutableBytes into) {
  for (; request.offset < into.size(); request.offset += kPartBytes) {
    client.call({request,
                 {},
                 into.subspan(request.offset, std::min(kPartBytes, into.size() - request.offset))});
  }
}

class Upload final : public SnapshotSink {
 public:
  Upload(Client& client, std::string label, Request begin)
      : client_(client), label_(std::move(label)) {
    begin.id = id_;
    const std::uint64_t bytes = client.call({begin}).reply.bytes;
    known_.resize(std::min<std::uint64_t>(bytes / sizeof(std::uint64_t), kExtentsMax));
    fetch_in_parts(client, {.verb = Verb::kKnown, .id = id_},
                   std::as_writable_bytes(std::span(known_)));
  }

  ~Upload() override {
    try {
      if (!committed_)
        client_.call(
            {.request = {.verb = Verb::kDiscard, .id = id_}, .resolve = Client::Resolve::kOnce});
    } catch (const std::exception& error) {
      log::detail(error.what());  // the server discards an idle upload by itself
    }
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

  std::optional<RecordLocation> reuse(Hash hash, std::uint32_t length) override {
    if (!may_have(hash)) return std::nullopt;
    const auto reserved = reserved_.find({hash, length});
    const RecordLocation location = reserved != reserved_.end()
                                        ? reserved->second
                                        : client_.call(ask_for(hash, length)).reply.location;
    return location.bytes > 0 ? std::optional(location) : std::nullopt;
  }

  // Asks now for the chunks that will probably be reused, so that no round trip adds to the pause.
  void reserve(std::span<const Extent> likely) {
    TaskGroup requests;
    for (const Extent& extent : likely) {
      if (extent.is_zero()) continue;
      const auto [entry, is_new] = reserved_.try_emplace({extent.hash, extent.length});
      if (!is_new) continue;
      while (!requests.wait_briefly(std::size_t{2} * kConnectionsMax)) {
      }
      if (requests.failed()) break;
      requests.start();
      client_.submit(ask_for(extent.hash, extent.length),
                     [&requests, &location = entry->second](const Client::Answer& answer,
                                                            const std::exception_ptr& failure) {
                       location = answer.reply.location;
                       requests.finish(failure);
                     });
    }
    requests.wait();
    requests.throw_if_failed();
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
    const Client::Answer answer = client_.call(
        {{.verb = Verb::kCommit, .name = name_of(label_), .id = id_}, text_bytes(text)});
    committed_ = true;
    manifest = parse_manifest(as_text(answer.body), label_);
  }

 private:
  Client::Call ask_for(Hash hash, std::uint32_t length) const {
    return {{.verb = Verb::kReuse, .id = id_, .hash = hash, .length = length}};
  }

  static std::string name_of(const std::string& label) {
    return label.substr(label.rfind('/') + 1);
  }

  Client& client_;
  const std::string label_;
  const std::string id_ = random_id();
  std::vector<std::uint64_t> known_;  // the low halves of the hashes that the server has, ascending
  std::map<std::pair<Hash, std::uint32_t>, RecordLocation> reserved_;
  bool committed_ = false;
};

class Download final : public RecordSource {
 public:
  Download(Client& client, std::string label, Request request, std::vector<PackInfo> packs)
      : client_(client),
        label_(std::move(label)),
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
    return label_ + "/" + packs_.at(pack).name;
  }

 private:
  Client& client_;
  const std::string label_;
  const Request request_;
  const std::vector<PackInfo> packs_;
};

class RemotePlace final : public SnapshotRef {
 public:
  RemotePlace(Client& client, std::string server, std::string name, std::string precopy)
      : client_(client),
        server_(std::move(server)),
        label_(server_ + "/" + name),
        name_(std::move(name)),
        precopy_(std::move(precopy)) {}

  std::string name() const override { return label_; }

  DestinationFacts examine(bool replace) override {
    const Reply reply =
        client_.call({{.verb = Verb::kExamine, .name = name_, .replace = replace}}).reply;
    return {reply.blockers, reply.bytes, reply.in_memory};
  }

  std::unique_ptr<SnapshotSink> create(bool replace) override {
    auto upload = std::make_unique<Upload>(client_, label_,
                                           Request{.verb = Verb::kBegin,
                                                   .name = name_,
                                                   .replace = replace,
                                                   .unchecked = !precopy_.empty()});
    upload->reserve(precopied_extents());
    return upload;
  }

  // A server hands out only what it would trust itself.
  Snapshot open(Trust /*trust*/) override {
    Snapshot snapshot{
        parse_manifest(as_text(client_.call({{.verb = Verb::kOpen, .name = name_}}).body), label_),
        {}};
    const Manifest& manifest = snapshot.manifest;
    Request request{.verb = Verb::kGetIndex, .name = name_, .hash = manifest.index_hash};
    std::vector<std::byte> index(manifest.index.bytes);
    fetch_in_parts(client_, request, index);
    request.verb = Verb::kGet;
    snapshot.chunks = {parse_index(index, manifest, label_),
                       std::make_unique<Download>(client_, label_, request, manifest.packs)};
    return snapshot;
  }

 private:
  std::vector<Extent> precopied_extents() {
    if (precopy_.empty()) return {};
    try {
      return RemotePlace(client_, server_, precopy_, "")
          .open(Trust::kMustBeOurs)
          .chunks.extents;
    } catch (const Error& error) {
      throw_if_interrupted();
      log::detail(error.what());  // all is then sent again
      return {};
    }
  }

  Client& client_;
  const std::string server_;
  const std::string label_;
  const std::string name_;
  const std::string precopy_;
};

class RemotePeer final : public Peer {
 public:
  RemotePeer(const Client::Options& options, Monitor& monitor)
      : name_(options.address.name()), client_(options, monitor) {}

  std::unique_ptr<SnapshotRef> place(const std::string& name, const std::string& precopy) override {
    return std::make_unique<RemotePlace>(client_, name_, name, precopy);
  }

  std::vector<Blocker> check(const Manifest& job, const Arrival& arrival) override {
    Manifest draft = job;
    describe_index(draft, random_id(), {});
    const std::string text = serialize_manifest(draft);
    return client_.call({{.verb = Verb::kCheck, .arrival = arrival}, text_bytes(text)})
        .reply.blockers;
  }

  void prepare(const Arrival& arrival) override {
    client_.call({{.verb = Verb::kPrepare, .arrival = arrival}});
  }

  Decision decide(const std::string& id, bool go) override {
    return client_
        .call({.request = {.verb = Verb::kDecide, .id = id, .go = go},
               .resolve = go ? Client::Resolve::kDogged : Client::Resolve::kOnce})
        .reply.decision;
  }

  void forget(const std::string& id) override {
    client_.call({.request = {.verb = Verb::kForget, .id = id}, .resolve = Client::Resolve::kOnce});
  }

 private:
  const std::string name_;
  Client client_;
};

}  // namespace

std::unique_ptr<Peer> make_remote_peer(const PeerAddress& address, Pipeline& pipeline,
                                       Duration deadline) {
  const unsigned connections = std::clamp(pipeline.threads(), kConnectionsMin, kConnectionsMax);
  return std::make_unique<RemotePeer>(Client::Options{address, connections, deadline},
                                      pipeline.monitor());
}

}  // namespace ckpt
