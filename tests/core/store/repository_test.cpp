#include <fcntl.h>
#include <gmock/gmock.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "core/encryption/encryption.h"
#include "core/pipeline/verify.h"
#include "core/store/ledger.h"
#include "core/store/series.h"
#include "core/store/tending.h"
#include "io/local_storage.h"
#include "tests/support/loopback_server.h"
#include "tests/support/minio_server.h"
#include "tests/support/streams.h"
#include "transport/s3/bucket_repository.h"
#include "transport/tcp/remote_peer.h"

namespace ckpt {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

auto is_refusal(const char* reason) { return AllOf(StartsWith("3: "), HasSubstr(reason)); }

class DirectoryRepositoryTest : public PipelineTest {
 protected:
  Manifest save(const std::string& name, const CreateOptions& options = {},
                SnapshotKind kind = SnapshotKind::kJob) {
    const auto sink = repository_->create(name, options);
    Manifest manifest{
        .kind = kind, .processes = {{.pid = 1}}, .streams = {{.bytes = mixed_stream().size()}}};
    sink->commit(manifest, store_all(*sink, mixed_stream()));
    return manifest;
  }

  Snapshot open(const std::string& name) { return repository_->open(name, Trust::kMustBeOurs); }

  bool is_intact(const std::string& name) {
    Snapshot snapshot = open(name);
    verify_snapshot(pipeline_, snapshot);
    return load_all(*snapshot.chunks.records, snapshot.chunks.extents, mixed_stream().size()) ==
           mixed_stream();
  }

  std::string failure_to_remove(const std::string& name) {
    return failure_of([&] { repository_->remove(name, ""); });
  }

  /// All that is in the directory, other than a server's own.
  std::vector<std::string> entries() const {
    std::vector<std::string> names = list_directory(directory_);
    std::erase(names, server_state_in(directory_).filename().string());
    return names;
  }

  Scratch scratch_;
  Path directory_ = scratch_ / "store";
  LocalStorage storage_{IoMode::kSync, monitor_, {}};
  std::optional<LoopbackServer> server_;
  std::shared_ptr<Repository> repository_ = directory_repository(storage_, directory_);
};

/// What every Repository promises.
class RepositoryTest : public DirectoryRepositoryTest,
                       public testing::WithParamInterface<std::string> {
 protected:
  RepositoryTest() {
    if (GetParam().ends_with("peer")) {
      const PeerAddress& peer = server_.emplace(storage_, directory_, scratch_ / "key").address();
      repository_ = make_remote_peer(peer, pipeline_, Duration(5000)).snapshots;
      address_ = peer.name();
    } else if (GetParam().ends_with("bucket")) {
      if (!MinioServer::is_installed()) return;
      directory_ = MinioServer::shared().make_bucket();
      const s3::Settings settings = MinioServer::shared().settings();
      bucket_.emplace(pipeline_, settings, s3::Bucket::Options{directory_.filename()});
      repository_ = s3::bucket_repository(pipeline_, settings, bucket_->options(), "");
      address_ = bucket_->address_of("");
    }
    if (GetParam().starts_with("encrypted")) repository_ = encryption_.around(repository_);
  }

  /// As another program would.
  void put(const std::string& name, const std::string& text) {
    bucket_ ? void(bucket_->put(name, text_bytes(text)))
            : void(scratch_.put("store/" + name, text));
  }

  Encryption encryption_{pipeline_, Key{1}};
  std::optional<s3::Bucket> bucket_;
  std::string address_ = directory_;
};

INSTANTIATE_TEST_SUITE_P(Each, RepositoryTest,
                         testing::Values("directory", "peer", "bucket", "encrypted_directory",
                                         "encrypted_peer", "encrypted_bucket"),
                         [](const auto& instance) { return instance.param; });

TEST_P(RepositoryTest, OfManyWhoSwapANoteAtOnceOnlyOneSucceeds) {
  EXPECT_FALSE(repository_->read_note("a.series"));
  std::string version;
  for (const std::string round : {"first ", "second "}) {
    std::atomic<int> winners = 0;
    pipeline_.for_each(8, [&](std::size_t i) {
      winners += repository_->swap_note("a.series", version, round + std::to_string(i)) ? 1 : 0;
    });
    const Note note = repository_->read_note("a.series").value();
    EXPECT_EQ(winners, 1);
    EXPECT_TRUE(note.text.starts_with(round) && !note.doubt);
    version = note.version;
  }
  EXPECT_TRUE(repository_->list("").empty());
  EXPECT_TRUE(repository_->swap_note("a.series", version, ""));
  EXPECT_FALSE(repository_->read_note("a.series"));
}

TEST_P(RepositoryTest, OpensWhatWasCommitted) {
  const Manifest manifest = save("snap");
  EXPECT_EQ(open("snap").manifest, manifest);
  EXPECT_TRUE(is_intact("snap"));
  EXPECT_THAT(failure_of([&] { open("other"); }), is_refusal("there is no snapshot"));
}

TEST_P(RepositoryTest, SpellsAddressesAsTheUserWould) {
  const SnapshotRef snapshot{repository_, "snap"};
  EXPECT_EQ(snapshot.address(), address_ + "/snap");
  EXPECT_EQ(snapshot.directory(),
            server_ || bucket_ ? std::nullopt : std::optional(directory_ / "snap"));
}

TEST_P(RepositoryTest, ListsOnlyCommittedSnapshotsInOrder) {
  EXPECT_THAT(names_in(*repository_), IsEmpty());
  for (const char* name : {"b c", "a"}) save(name);
  if (!bucket_) {
    save("staged");
    std::filesystem::rename(directory_ / "staged", directory_ / ".ckpt-partial-00000000000000aa");
    std::filesystem::create_directory_symlink("a", directory_ / "link");
  }
  put("file", "");
  put("web/manifest.json", "{}");
  const auto unfinished = repository_->create("unfinished", {});
  EXPECT_THAT(names_in(*repository_), ElementsAre("a", "b c"));
}

TEST_P(RepositoryTest, TakesNoLongerNameForTheOneThatIsAskedFor) {
  save("snap-copy");
  EXPECT_THAT(repository_->listings_of("snap"), IsEmpty());
  save("snap");
  EXPECT_THAT(repository_->listings_of("snap"),
              ElementsAre(testing::Field(&Listing::name, "snap")));
}

TEST_P(RepositoryTest, AnAbandonedSinkLeavesNothing) {
  store_all(*repository_->create("snap", {}), mixed_stream());
  EXPECT_THAT(entries(), IsEmpty());
}

TEST_P(RepositoryTest, ReplacesOnlyWhenAskedTo) {
  EXPECT_THAT(repository_->examine("snap", false).blockers, IsEmpty());
  EXPECT_THAT(entries(), IsEmpty());
  const Manifest first = save("snap");
  EXPECT_EQ(repository_->examine("snap", false).blockers.size(), 1U);
  EXPECT_NE(failure_of([&] { save("snap"); }), "");
  EXPECT_EQ(open("snap").manifest, first);

  EXPECT_THAT(repository_->examine("snap", true).blockers, IsEmpty());
  const Manifest second = save("snap", {.replace = true});
  EXPECT_EQ(open("snap").manifest, second);
  EXPECT_THAT(entries(), ElementsAre("snap"));
}

TEST_P(RepositoryTest, RemovingASnapshotHarmsNoneThatSharesItsChunks) {
  save("first");
  save("second", {.precopy = "first"});
  repository_->remove("first", "");
  EXPECT_THAT(entries(), ElementsAre("second"));
  EXPECT_TRUE(is_intact("second"));
  EXPECT_THAT(failure_to_remove("first"), is_refusal("there is no snapshot"));
}

TEST_P(RepositoryTest, AMissingPrecopyIsPassedOver) {
  save("snap", {.precopy = "gone"});
  EXPECT_TRUE(is_intact("snap"));
}

TEST_P(RepositoryTest, RemovesNothingThatIsNotASnapshot) {
  save("snap");
  put("file", "");
  put("web/manifest.json", "{}");
  if (!bucket_) {
    std::filesystem::create_directory(directory_ / "empty");
    std::filesystem::create_directory_symlink("snap", directory_ / "link");
  }
  const std::vector<std::string> before = entries();
  for (const char* name : {"file", "web", "empty", "link", "", ".", "..", "../store/snap"}) {
    EXPECT_THAT(failure_to_remove(name), is_refusal("snapshot")) << name;
  }
  EXPECT_EQ(entries(), before);
  EXPECT_TRUE(is_intact("snap"));
}

TEST_P(RepositoryTest, KeepsASnapshotThatHoldsForeignFiles) {
  save("snap");
  for (const char* name : {"notes.txt", "00000000000000aa-00000.pack"}) {
    // In a bucket, another writer's objects lie beside the snapshot until it commits.
    if (bucket_ && name != std::string_view("notes.txt")) continue;
    put(Path("snap") / name, "");
    EXPECT_THAT(failure_to_remove("snap"), is_refusal(name));
    EXPECT_GT(std::filesystem::remove_all(directory_ / "snap" / name), 0U);
  }
  EXPECT_TRUE(is_intact("snap"));
}

TEST_P(RepositoryTest, KeepsASuspendedJobsState) {
  save("state", {}, SnapshotKind::kGpuState);
  EXPECT_THAT(failure_to_remove("state"), is_refusal("suspended job"));
  EXPECT_TRUE(is_intact("state"));
}

class LedgerTest : public DirectoryRepositoryTest {
 protected:
  Ledger ledger_of(const Writer& writer) const { return {series_, writer, Cancellation()}; }

  void come_and_go(const Writer& writer) const {
    ledger_of(writer).take([&](SeriesRecord& record) { record.writer = writer.id; });
    ledger_of(writer).release();
  }

  const Collection series_{repository_, ""};
  const Writer earlier_ = Writer::here(kUsualLeaseTerm, false);
  Writer writer_ = Writer::here(kUsualLeaseTerm, false);
};

TEST_F(LedgerTest, StopsAWriterThatWasReplacedBeforeItBegan) {
  come_and_go(earlier_);
  writer_.predecessor = ledger_of(writer_).take().writer;
  ledger_of(writer_).release();
  come_and_go(Writer::here(kUsualLeaseTerm, false));
  EXPECT_THAT(failure_of([&] { ledger_of(writer_).take(); }), is_refusal("has taken over"));
}

// Has only notes, and calls `before_read` with the number of each reading.
class WatchedNotes final : public Repository {
 public:
  WatchedNotes(Repository& real, std::function<void(int)> before_read)
      : real_(real), before_read_(std::move(before_read)) {}

  std::optional<Note> read_note(const std::string& name) override {
    before_read_(++reads_);
    return real_.read_note(name);
  }
  bool swap_note(const std::string& name, const std::string& version,
                 const std::string& text) override {
    return real_.swap_note(name, version, text);
  }
  std::string address_of(const std::string& name) const override { return real_.address_of(name); }
  MOCK_METHOD(std::vector<Listing>, list, (const std::string&), (override));
  MOCK_METHOD(Snapshot, open, (const std::string&, Trust), (override));
  MOCK_METHOD(DestinationFacts, examine, (const std::string&, bool), (override));
  MOCK_METHOD(std::unique_ptr<SnapshotSink>, create, (const std::string&, const CreateOptions&),
              (override));
  MOCK_METHOD(void, remove, (const std::string&, const std::string&), (override));
  MOCK_METHOD(void, sweep, (), (override));

 private:
  Repository& real_;
  const std::function<void(int)> before_read_;
  int reads_ = 0;
};

TEST_F(LedgerTest, TakesOneLateWriteForNoSignOfLife) {
  const Writer other = Writer::here(Duration(600), false);
  ledger_of(other).take();
  const auto take_while_it_writes = [&](int last_read) {
    const auto write = [&](int read) {
      if (read <= last_read) ledger_of(other).renew();
    };
    const Collection watched{std::make_shared<WatchedNotes>(*repository_, write), ""};
    return Ledger(watched, writer_, Cancellation()).take();
  };
  EXPECT_THAT(failure_of([&] { take_while_it_writes(100); }), is_refusal("is being written"));
  EXPECT_EQ(take_while_it_writes(2).lease.value().holder, writer_.id);
}

TEST_F(LedgerTest, NamesAWriterWhoseFirstSaveCouldNotNoteThat) {
  come_and_go(earlier_);
  ledger_of(writer_).take([](SeriesRecord& record) { record.is_finished = true; });
  writer_.has_begun = true;
  ledger_of(writer_).renew();
  const SeriesRecord record = read_record(series_).record;
  EXPECT_EQ(record.writer, writer_.id);
  EXPECT_FALSE(record.is_finished);
}

// The calling thread can still open a directory, and the files in it, as on a share that is
// failing.
void fail_listings() {
  std::array<sock_filter, 4> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getdents64, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EIO),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

class TendingTest : public LedgerTest {
 protected:
  Prospects attempt(const Tending& tending) const {
    return tend(series_, writer_, tending, Blockers(), Cancellation());
  }
  std::string failure_to(const Tending& tending) const {
    return failure_of([&] { attempt(tending); });
  }

  const std::vector<std::string> command_ = {"train"};
};

TEST_F(TendingTest, TakesNoSeriesThatCannotBeListedForAnEmptyOne) {
  save("snap-000001");
  std::thread([&] {
    fail_listings();
    EXPECT_THAT(failure_to(Opening{command_}), is_refusal("Input/output error"));
    EXPECT_THAT(failure_to(Beginning{command_}), is_refusal("Input/output error"));
  }).join();
}

TEST_F(TendingTest, StartsNoJobFromNothingIfTheFirstListingHasMissedASnapshot) {
  EXPECT_THAT(attempt(Opening{command_}).candidates, IsEmpty());
  save("snap-000001");
  EXPECT_THAT(failure_to(Beginning{command_}), is_refusal("has snapshots after all"));
  EXPECT_THAT(read_record(series_).record.candidates_among({1}), ElementsAre(1));
}

TEST_F(DirectoryRepositoryTest, TakesHiddenNames) {
  save(".snap");
  EXPECT_THAT(names_in(*repository_), ElementsAre(".snap"));
  repository_->remove(".snap", "");
  EXPECT_THAT(entries(), IsEmpty());
}

TEST_F(DirectoryRepositoryTest, EmptiesAMountPoint) {
  const Path volume = directory_ / "volume";
  std::filesystem::create_directories(volume);
  // A namespace of one thread, which takes the mount along when it ends.
  const auto in_own_namespace = [&] {
    if (::unshare(CLONE_NEWNS) != 0 ||
        ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        ::mount("tmpfs", volume.c_str(), "tmpfs", 0, "mode=700") != 0)
      return false;
    Manifest manifest{.processes = {{.pid = 1}}};
    repository_->create("volume", {})->commit(manifest, {});
    EXPECT_THAT(names_in(*repository_), ElementsAre("volume"));
    repository_->remove("volume", "");
    EXPECT_THAT(list_directory(volume), IsEmpty());
    return true;
  };
  if (!std::async(std::launch::async, in_own_namespace).get()) GTEST_SKIP() << "cannot mount";
}

TEST_P(RepositoryTest, AChildReusesItsParentAndOutlivesIt) {
  save("parent");
  EXPECT_GT(save("child", {.parent = repository_->address_of("parent")}).shared_bytes(), 0U);
  repository_->remove("parent", "");
  EXPECT_TRUE(is_intact("child"));
}

class CheckedParentTest : public RepositoryTest {
 protected:
  CheckedParentTest() : pack_(directory_ / "parent" / save("parent").packs.at(0).name) {}

  CheckedParts check() { return repository_->check_parent(pipeline_, "parent", nullptr); }

  CreateOptions options(const CheckedParts& checked) const {
    return {.parent = repository_->address_of("parent"), .checked = checked};
  }

  /// Leaves its size and its mtime as they were.
  void damage_parent() const {
    const auto modified = std::filesystem::last_write_time(pack_);
    // Some kernels stamp files with a clock that ticks only this often.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    const UniqueFd fd = open_file(pack_, O_WRONLY);
    ASSERT_EQ(::pwrite(fd.get(), "damage", 6, 300), 6);
    std::filesystem::last_write_time(pack_, modified);
  }

  const Path pack_;
};

INSTANTIATE_TEST_SUITE_P(Each, CheckedParentTest,
                         testing::Values("directory", "encrypted_directory"),
                         [](const auto& instance) { return instance.param; });

TEST_P(CheckedParentTest, DamageBeforeTheCheckIsNotHandedDown) {
  damage_parent();
  EXPECT_GT(save("child", options(check())).shared_bytes(), 0U);
  EXPECT_TRUE(is_intact("child"));
}

TEST_P(CheckedParentTest, DamageAfterTheCheckIsNotHandedDown) {
  const CheckedParts checked = check();
  ASSERT_EQ(checked.size(), 1U);
  damage_parent();
  EXPECT_GT(save("child", options(checked)).shared_bytes(), 0U);
  EXPECT_TRUE(is_intact("child"));
}

TEST_P(RepositoryTest, ACopyOfFormat1HasTheSameContentInTheCurrentFormat) {
  const Path golden = CKPT_GOLDEN_SNAPSHOT;
  Snapshot original = storage_.open(golden, Trust::kAnyOwner);
  {
    const auto sink = repository_->create("copy", {});
    ChunkStore store(pipeline_, *sink, Compression::kNever);
    store.copy_from(original.chunks);
    sink->commit(original.manifest, store.drain());
  }
  Snapshot copy = open("copy");
  verify_snapshot(pipeline_, copy);
  EXPECT_EQ(copy.manifest.format, kFormatVersion);
  EXPECT_TRUE(std::ranges::equal(copy.chunks.extents, original.chunks.extents, {}, &Extent::hash,
                                 &Extent::hash));
}

TEST_F(DirectoryRepositoryTest, ADraftOutlivesItsSinkUntilItIsCleanedUp) {
  const Draft draft{random_id()};
  const auto written = store_all(*repository_->create("snap", {.draft = draft}), mixed_stream());
  EXPECT_EQ(storage_.salvage({directory_ / "snap"}, draft.id, {}, nullptr).extents.size(),
            written.size());
  storage_.clean_up(directory_ / "snap", draft.id);
  EXPECT_THAT(entries(), IsEmpty());
}

class PlacesTest : public DirectoryRepositoryTest, public Places {
 protected:
  Peer reach(const PeerAddress& /*address*/) override { throw std::logic_error("no peer is here"); }
  std::shared_ptr<Repository> repository_at(const Location& folder) override {
    return directory_repository(storage_, folder.directory);
  }
};

TEST_F(PlacesTest, AResolvedPathPrintsAsItWasGiven) {
  for (const char* path : {"/", "/snap", "/a/.snap", "/a/b/", "snap"}) {
    EXPECT_EQ(resolve(Path(path)).address(), path);
    EXPECT_EQ(resolve(Path(path)).directory(), Path(path));
  }
}

TEST_F(PlacesTest, AnIoErrorPassesOverOnlyASnapshotThatCannotBeRead) {
  save("snap-000001");
  const Path pack = directory_ / "snap-000002" / save("snap-000002").packs.at(0).name;
  std::vector<PassedOver> passed_over;
  const auto failure = [&] {
    return failure_of([&] {
      use_newest_whole(pipeline_, *this, {.directory = directory_}, passed_over,
                       [](const SnapshotRef& snapshot) {
                         snapshot.open(Trust::kAnyOwner);
                         if (snapshot.name == "snap-000002")
                           throw os_error("read " + snapshot.address(), EIO);
                       });
    });
  };
  EXPECT_THAT(failure(), HasSubstr("Input/output error"));
  EXPECT_THAT(passed_over, IsEmpty());

  write_all(open_file(pack, O_WRONLY).get(), Data(kRecordAlignment), pack);
  EXPECT_EQ(failure(), "");
  ASSERT_EQ(passed_over.size(), 1U);
  EXPECT_EQ(passed_over[0].error.id(), ErrorId::kIoError);
}

TEST_F(PlacesTest, RefusesAPeerWithoutANameOrAKey) {
  const auto failure = [&](const char* text) {
    return failure_of([&] { resolve(parse_location(text).value()); });
  };
  EXPECT_EQ(failure("tcp://127.0.0.1:1"), "2: tcp://127.0.0.1:1 names no snapshot");
  EXPECT_EQ(failure("tcp://127.0.0.1:1/snap"), "2: talking to another node needs a key");
}

}  // namespace
}  // namespace ckpt
