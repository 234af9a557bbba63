#include "core/encryption/encryption.h"

#include <gmock/gmock.h>

#include <set>

#include "core/format/index.h"
#include "core/pipeline/verify.h"
#include "core/store/snapshot_ref.h"
#include "io/directory_repository.h"
#include "io/local_storage.h"
#include "tests/support/streams.h"

namespace ckpt {
namespace {

using testing::StartsWith;

// A forger can write anything, and makes all the checksums right. Only the key is out of reach.
class EncryptionTest : public PipelineTest {
 protected:
  struct Envelope {
    Manifest manifest;
    std::vector<Extent> extents;
    std::vector<Data> records;  // one for each extent
  };

  void save(const std::string& name, Bytes stream) {
    const auto sink = encrypted_->create(name, {});
    Manifest manifest{.processes = {{.pid = 1}}, .streams = {{.bytes = stream.size()}}};
    sink->commit(manifest, store_all(*sink, stream));
  }

  Envelope read(const std::string& name) {
    Snapshot stored = stored_->open(name, Trust::kAnyOwner);
    Envelope envelope{stored.manifest, stored.chunks.extents};
    for (const Extent& extent : envelope.extents) {
      const Bytes record = pipeline_.read_record(*stored.chunks.records, extent.record);
      envelope.records.emplace_back(record.begin(), record.end());
    }
    return envelope;
  }

  std::string failure_after(const std::function<void(Envelope&)>& forge) {
    Envelope envelope = read("snap");
    forge(envelope);
    {
      const auto sink = stored_->create("forged", {.replace = true});
      const MutableBytes buffer = aligned_.bytes();
      for (std::size_t i = 0; i < envelope.extents.size(); ++i) {
        std::ranges::copy(envelope.records[i], buffer.begin());
        auto header = load<RecordHeader>(buffer);
        envelope.extents[i].record = write_now(*sink, seal_record(header, buffer));
      }
      sink->commit(envelope.manifest, envelope.extents);
    }
    return failure_of([&] {
      Snapshot snapshot = encrypted_->open("forged", Trust::kMustBeOurs);
      verify_snapshot(pipeline_, snapshot);
    });
  }

  void SetUp() override {
    save("snap", mixed_stream());
    save("other", synthetic(Content::kFp32, mixed_stream().size()));
  }

  Scratch scratch_;
  Mapping aligned_ = Mapping::anonymous(kRecordBytesMax);
  LocalStorage storage_{IoMode::kSync, monitor_, {}};
  // The forgeries are under another name, which must not be what gives them away.
  Encryption encryption_{pipeline_, Key{1}, {.plain = false, .renamed = true}};
  std::shared_ptr<Repository> stored_ = directory_repository(storage_, scratch_ / "store");
  std::shared_ptr<Repository> encrypted_ = encryption_.around(stored_);
};

TEST_F(EncryptionTest, AFaithfulRewritingPasses) {
  EXPECT_EQ(failure_after([](Envelope& /*envelope*/) {}), "");
}

TEST_F(EncryptionTest, EveryForgeryIsDamage) {
  const Envelope other = read("other");
  const std::map<std::string, std::function<void(Envelope&)>> forgeries = {
      {"changed", [](Envelope& e) { e.records[1][100] ^= std::byte{1}; }},
      {"swapped", [](Envelope& e) { std::swap(e.records[0], e.records[1]); }},
      {"renamed",
       [](Envelope& e) {
         e.records[0] = e.records[1];
         auto header = load<RecordHeader>(e.records[0]);
         header.hash = e.extents[0].hash;
         store(e.records[0], header);
       }},
      {"from another", [&](Envelope& e) { e.records[0] = other.records[0]; }},
      {"plain",
       [](Envelope& e) {
         RecordHeader header = describe_chunk(Bytes(mixed_stream()).first(100'003));
         e.records[0].resize(kRecordBytesMax);
         ChunkCodec::local().encode_record(Bytes(mixed_stream()).first(100'003), false, header,
                                           e.records[0]);
         std::fill(e.records.begin(), e.records.end() - 1, Data(e.records[0]));
       }},
      {"dropped",
       [](Envelope& e) {
         e.extents.erase(e.extents.end() - 2);
         e.records.erase(e.records.end() - 2);
       }},
      {"without its index", [](Envelope& e) { e.extents.pop_back(); }},
      {"another's index", [&](Envelope& e) { e.records.back() = other.records.back(); }},
      {"another's root", [&](Envelope& e) { e.manifest.sealed = other.manifest.sealed; }},
      {"redated", [](Envelope& e) { e.manifest.created = "2099-01-01T00:00:00Z"; }},
      {"a short root", [](Envelope& e) { e.manifest.sealed = "00"; }}};
  for (const auto& [name, forge] : forgeries)
    EXPECT_THAT(failure_after(forge), StartsWith("4: ")) << name;
  EXPECT_THAT(failure_after([](Envelope& e) { e.manifest.sealed.clear(); }), StartsWith("3: "));
}

TEST_F(EncryptionTest, NoNonceIsUsedTwice) {
  save("again", mixed_stream());
  std::set<std::pair<std::array<std::uint64_t, 2>, std::uint64_t>> nonces;
  for (const char* name : {"snap", "again", "other"}) {
    for (const Data& record : read(name).records) {
      const Seal seal = seal_of(record_payload(load<RecordHeader>(record), record).value()).value();
      EXPECT_TRUE(nonces.emplace(seal.salt, seal.number).second);
    }
  }
  EXPECT_GT(nonces.size(), 40U);
}

TEST_F(EncryptionTest, ARecordThatGrowsByAPageComesBack) {
  const Data noise = synthetic(Content::kNoise, 40'000);
  for (const std::size_t chunk : {3920, 3921, 4032, 4033}) {
    const auto sink = encrypted_->create("edge", {.replace = true});
    Manifest manifest{.processes = {{.pid = 1}}, .streams = {{.bytes = noise.size()}}};
    sink->commit(manifest, store_all(*sink, noise, chunk));
    Snapshot sealed = encrypted_->open("edge", Trust::kMustBeOurs);
    copy_snapshot(pipeline_, sealed, *stored_->create("plain", {true}));
    Snapshot plain = stored_->open("plain", Trust::kAnyOwner);
    verify_snapshot(pipeline_, plain);
    EXPECT_EQ(load_all(*plain.chunks.records, plain.chunks.extents, noise.size()), noise);
  }
}

}  // namespace
}  // namespace ckpt
