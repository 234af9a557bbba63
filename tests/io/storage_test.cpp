#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include "core/codec/chunk_codec.h"
#include "core/encryption/encryption.h"
#include "core/pipeline/forwarder.h"
#include "core/pipeline/verify.h"
#include "io/directory_repository.h"
#include "io/layout.h"
#include "io/local_storage.h"
#include "tests/support/streams.h"

namespace ckpt {
namespace {

using testing::HasSubstr;

const char* const kId = "00000000000000aa";

Manifest manifest_for(const Data& stream) {
  return {.processes = {{.pid = 1}}, .streams = {{.bytes = stream.size()}}};
}

void overwrite(const Path& file, std::uint64_t offset, Bytes bytes) {
  ASSERT_EQ(::pwrite(open_file(file, O_WRONLY).get(), bytes.data(), bytes.size(),
                     static_cast<off_t>(offset)),
            static_cast<ssize_t>(bytes.size()));
}

class StorageTest : public PipelineTest {
 protected:
  Scratch scratch_;
  Path location_ = scratch_ / "snap";
  LocalStorage storage_{IoMode::kAuto, monitor_, pipeline_.records().memory()};
  const Data& stream_ = mixed_stream();
};

TEST_F(StorageTest, RoundTripsAcrossManyPacksInEveryMode) {
  for (const IoMode mode : {IoMode::kAuto, IoMode::kSync}) {
    for (const Path& parent : {scratch_.path(), Path("/dev/shm")}) {
      const Scratch place(parent);
      PackIo io(mode, monitor_, pipeline_.records().memory());
      DirectoryWriter writer(io, place / "snap", kId, false, {}, 512 * kKiB);
      const std::vector<Extent> extents = store_all(writer, stream_);
      EXPECT_FALSE(std::filesystem::exists(place / "snap"));
      Manifest manifest = manifest_for(stream_);
      writer.commit(manifest, extents);
      EXPECT_GE(manifest.packs.size(), 3U);

      LocalStorage storage(mode, monitor_, {});
      Snapshot snapshot = storage.open(place / "snap", Trust::kMustBeOurs);
      EXPECT_EQ(snapshot.manifest, manifest);
      verify_snapshot(pipeline_, snapshot);
      EXPECT_TRUE(load_all(*snapshot.chunks.records, snapshot.chunks.extents, stream_.size()) ==
                  stream_);
    }
  }
}

TEST_F(StorageTest, RecordsThatAreReadAheadComeWholeOrAsDamage) {
  PackIo io(IoMode::kAuto, monitor_, pipeline_.records().memory());
  DirectoryWriter writer(io, location_, kId, false, {});
  const std::vector<Extent> extents = store_all(writer, stream_);
  Manifest manifest = manifest_for(stream_);
  writer.commit(manifest, extents);
  const auto load_expecting = [&](const std::function<void()>& before, const auto& after) {
    Snapshot snapshot = storage_.open(location_, Trust::kMustBeOurs);
    std::set<RecordLocation> records;
    for (const Extent& extent : snapshot.chunks.extents) {
      if (!extent.is_zero()) records.insert(extent.record);
    }
    before();
    snapshot.chunks.records->expect({records.begin(), records.end()});
    after();
    return load_all(*snapshot.chunks.records, snapshot.chunks.extents, stream_.size());
  };
  const Path pack = location_ / manifest.packs[0].name;
  const auto nothing = [] {};
  const auto cut = [&] { std::filesystem::resize_file(pack, kRecordAlignment); };
  EXPECT_TRUE(load_expecting(nothing, nothing) == stream_);
  EXPECT_THROW(load_expecting(nothing, cut), Error);
  std::filesystem::resize_file(pack, manifest.packs[0].bytes);
  EXPECT_THROW(load_expecting(cut, nothing), Error);
}

TEST(MemoryView, ReadsWhatIsWrittenLaterAndDeclinesHolesAndTheEnd) {
  const Scratch place("/dev/shm");
  const UniqueFd file = open_file(place / "pack", O_RDWR | O_CREAT);
  const MemoryView view(file.get(), kMiB);
  const Data written = synthetic(Content::kNoise, 8192);
  overwrite(place / "pack", 16384, written);
  Data found(written.size());
  ASSERT_TRUE(view.read(16384, found));
  EXPECT_EQ(found, written);
  for (const std::uint64_t offset : {0 * kKiB, 12 * kKiB, 20 * kKiB, kMiB - 4096, 2 * kMiB}) {
    EXPECT_FALSE(view.read(offset, found)) << offset;
  }
}

TEST(MemoryView, SurvivesAFileThatIsCutShortDuringARead) {
  const Scratch place("/dev/shm");
  const UniqueFd file = open_file(place / "pack", O_RDWR | O_CREAT);
  const Data written = synthetic(Content::kNoise, 2 * kMiB);
  const MemoryView view(file.get(), written.size());
  Data found(written.size());
  for (int round = 0; round < 50; ++round) {
    overwrite(place / "pack", 0, written);
    ASSERT_TRUE(view.read(0, found));
    const std::jthread cutter([&] { std::filesystem::resize_file(place / "pack", 0); });
    while (view.read(0, found)) {
    }
  }
}

TEST_F(StorageTest, AForwarderCompressesAheadOnlyWhatTheSinkLacks) {
  struct Sink : MemoryPack {
    bool may_have(Hash hash) const override { return hash == known; }
    Hash known;
  } sink;
  const Data floats = synthetic(Content::kBf16, 2 * kMiB);
  sink.known = hash_of(Bytes(floats).first(kMiB));
  const auto spool = storage_.create(location_, kId, false, {});
  Forwarder forwarder(pipeline_, *spool, std::nullopt, sink, Compression::kAlways);
  for (const std::uint64_t i : {0, 1})
    forwarder.spooling().store({0, i * kMiB, i, Bytes(floats).subspan(i * kMiB, kMiB)});
  const std::vector<Extent> spooled = forwarder.spooling().drain();
  EXPECT_GT(spooled[0].record.bytes, kMiB);
  EXPECT_LT(spooled[1].record.bytes, kMiB * 3 / 4);
  EXPECT_TRUE(load_all(sink, forwarder.sending().drain(), floats.size()) == floats);
}

TEST_F(StorageTest, RemovingATreeTakesItsBigFilesAndNotThoseItLinksTo) {
  for (const char* name : {"snap/a", "snap/b", "other/c"}) {
    scratch_.put(name, "");
    std::filesystem::resize_file(scratch_ / name, 100 * kMiB);
  }
  std::filesystem::create_symlink(scratch_ / "other/c", location_ / "file");
  std::filesystem::create_symlink(scratch_ / "other", scratch_ / "link");
  remove_tree(location_);
  remove_tree(scratch_ / "link");
  EXPECT_THAT(list_directory(scratch_.path()), testing::ElementsAre("other"));
  EXPECT_TRUE(std::filesystem::exists(scratch_ / "other/c"));
}

TEST_F(StorageTest, VerifyReadsEvenTheRecordsOfZeros) {
  const Data zeros(300'000);
  const auto writer = storage_.create(location_, kId, false, {});
  Manifest manifest = manifest_for(zeros);
  writer->commit(manifest, store_all(*writer, zeros));
  overwrite(location_ / manifest.packs[0].name, 5000, text_bytes("x"));
  Snapshot snapshot = storage_.open(location_, Trust::kAnyOwner);
  EXPECT_THAT(failure_of([&] { verify_snapshot(pipeline_, snapshot); }), HasSubstr("byte 4096"));
}

TEST_F(StorageTest, ASnapshotThatAppearsMeanwhileIsNotReplaced) {
  const auto writer = storage_.create(location_, kId, false, {});
  scratch_.put("snap/manifest.json", "theirs");
  Manifest manifest = manifest_for({});
  EXPECT_THAT(failure_of([&] { writer->commit(manifest, {}); }), HasSubstr("publish"));
  storage_.clean_up(location_, kId);
  EXPECT_EQ(read_text(location_ / kManifestName), "theirs");
  EXPECT_THAT(list_directory(scratch_.path()), testing::ElementsAre("snap"));
}

TEST_F(StorageTest, SalvageReadsPastHolesAndPrefersTheIntactCopy) {
  const std::vector<Extent> extents =
      store_all(*storage_.create(location_, kId, false, {}), stream_);
  const Path pack = staging_path(location_, kId) / pack_file_name(kId, "00000");
  overwrite(pack, extents[2].record.offset, Data(extents[2].record.bytes));  // never written
  overwrite(pack, extents[4].record.offset + 8192, Data(kRecordAlignment));  // torn

  // The first file has no room, and the second ends within a record.
  const Path rescue = storage_.rescue_path(location_, kId);
  std::ofstream(rescue) << read_text(pack)->substr(extents[5].record.offset, 5000);
  const auto sink = storage_.open_rescue({{scratch_ / "none", 0}, {rescue, kGiB}});
  ChunkStore store(pipeline_, *sink, Compression::kNever);
  for (const Extent& lost : {extents[2], extents[4]}) {
    store.store({0, lost.offset, lost.sequence, Bytes(stream_).subspan(lost.offset, lost.length)});
  }
  store.drain();

  const StoredChunks found = storage_.salvage({location_}, kId, {}, nullptr);
  EXPECT_EQ(found.extents.size(), extents.size());
  EXPECT_TRUE(load_all(*found.records, found.extents, stream_.size()) == stream_);
}

TEST_F(StorageTest, ADuplicateRecordStandsForItsOriginal) {
  const Data chunk = synthetic(Content::kBf16, 50'000);
  const auto sink = storage_.open_rescue({{scratch_ / "pack", kGiB, true}});
  RecordHeader duplicate{.encoding = Encoding::kDuplicate,
                         .length = 50'000,
                         .offset = 50'000,
                         .sequence = 1,
                         .hash = hash_of(chunk)};
  Data buffer(kRecordAlignment);
  sink->write(seal_record(duplicate, buffer), [](auto, const auto&) {});
  store_all(*sink, chunk);

  const StoredChunks found = storage_.salvage({}, kId, {scratch_ / "pack"}, nullptr);
  const Data& twice = load_all(*found.records, found.extents, 100'000);
  EXPECT_TRUE(std::equal(chunk.begin(), chunk.end(), &twice[50'000]));
}

TEST_F(StorageTest, CleaningUpSparesPacksWhoseManifestCannotBeRead) {
  const auto writer = storage_.create(location_, kId, false, {});
  Manifest manifest = manifest_for(stream_);
  writer->commit(manifest, store_all(*writer, stream_));
  make_private_directory(staging_path(location_, kId));
  scratch_.put("snap/manifest.json", "");
  storage_.clean_up(location_, kId);
  EXPECT_EQ(list_directory(location_).size(), 3U);
}

TEST_F(StorageTest, ARescueNeverWritesThroughALink) {
  const Path rescue = storage_.rescue_path(location_, kId);
  scratch_.put("precious", "mine");
  make_private_directory(rescue.parent_path());
  std::filesystem::create_symlink(scratch_ / "precious", rescue);
  const auto sink = storage_.open_rescue({{rescue, kGiB, true}});
  EXPECT_THAT(failure_of([&] { store_all(*sink, stream_); }), HasSubstr("File exists"));
  EXPECT_EQ(read_text(scratch_ / "precious"), "mine");
}

// If this fails, snapshots that users have stored no longer open.
TEST_F(StorageTest, TheGoldenSnapshotOfFormat1StillOpens) {
  Snapshot snapshot = storage_.open(CKPT_GOLDEN_SNAPSHOT, Trust::kAnyOwner);
  verify_snapshot(pipeline_, snapshot);
  const StreamInfo& image = snapshot.manifest.streams.at(0);
  EXPECT_EQ(image.kind, StreamKind::kGpuImage);
  const Data& bytes = load_all(*snapshot.chunks.records,
                               extents_of_stream(snapshot.chunks.extents, 0), image.bytes);
  EXPECT_EQ(to_hex(hash_of(bytes)), "840d013a02c4927aa1d3daa5943e4fb2");
}

TEST_F(StorageTest, TheGoldenSnapshotsOfFormat2StillOpen) {
  const Path golden = Path(CKPT_GOLDEN_SNAPSHOT).parent_path() / "format-2";
  std::vector<std::uint32_t> on_gpu(kMiB);
  for (std::uint32_t i = 0; i < 8192; ++i) on_gpu[i] = 0x3f803f80 + i % 61;
  for (const std::string name : {"tracked", "encrypted"}) {
    const Encryption encryption(pipeline_,
                                name == "encrypted" ? key_in(golden / "key") : std::nullopt);
    Snapshot snapshot =
        encryption.around(directory_repository(storage_, golden))->open(name, Trust::kAnyOwner);
    verify_snapshot(pipeline_, snapshot);
    const Manifest& manifest = snapshot.manifest;
    const auto hash_of_stream = [&](StreamKind kind) {
      const auto stream = std::ranges::find(manifest.streams, kind, &StreamInfo::kind);
      const auto number = static_cast<std::uint32_t>(stream - manifest.streams.begin());
      return hash_of(load_all(*snapshot.chunks.records,
                              extents_of_stream(snapshot.chunks.extents, number),
                              manifest.streams.at(number).bytes));
    };
    EXPECT_EQ(manifest.labels, (std::vector<KeyValue>{{"step", "1"}}));
    EXPECT_EQ(manifest.saved_files.size(), 4U);
    EXPECT_EQ(hash_of_stream(StreamKind::kDeviceMemory), hash_of(std::as_bytes(std::span(on_gpu))));
    EXPECT_EQ(hash_of_stream(StreamKind::kSavedFile), hash_of(text_bytes("step,loss\n1,2.5\n")));
  }
}

TEST_F(StorageTest, ChunksAreMatchedByContentWhereverTheyLieAndStoredOnce) {
  constexpr std::size_t kChunk = 100'000;
  const Data noise = synthetic(Content::kNoise, 10 * kChunk);
  Manifest parent = manifest_for(noise);
  const auto first = storage_.create(location_, kId, false, {});
  first->commit(parent, store_all(*first, noise, kChunk));

  // Without its first chunk, and with a new one three times at the end.
  Data shifted(noise.begin() + kChunk, noise.end());
  for (int i = 0; i < 3; ++i) shifted.insert(shifted.end(), &noise[1], &noise[1] + kChunk);
  Manifest manifest = manifest_for(shifted);
  const auto second = storage_.create(scratch_ / "child", "00000000000000bb", false, {});
  EXPECT_EQ(second->share_with({location_}, true).size(), 10U);
  second->commit(manifest, store_all(*second, shifted, kChunk));
  EXPECT_LT(manifest.stored_bytes() - manifest.shared_bytes(), 2 * kChunk);

  remove_tree(location_);
  Snapshot child = storage_.open(scratch_ / "child", Trust::kMustBeOurs);
  verify_snapshot(pipeline_, child);
  EXPECT_TRUE(load_all(*child.chunks.records, child.chunks.extents, shifted.size()) == shifted);
}

}  // namespace
}  // namespace ckpt
