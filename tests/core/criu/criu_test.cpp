#include "core/criu/criu.h"

#include <gmock/gmock.h>

#include "core/criu/pages.h"
#include "core/criu/run.h"
#include "io/local_storage.h"
#include "tests/support/streams.h"

namespace ckpt {
namespace {

TEST(InstalledCriu, RemembersTheProgramButNotItsAbsence) {
  const Scratch scratch;
  const std::unique_ptr<Criu> criu = installed_criu(scratch / "criu");
  criu->find_in_background();
  EXPECT_THAT(failure_of([&] { criu->version(); }), testing::StartsWith("3: CRIU is missing"));
  replace_text(scratch / "criu", "#!/bin/sh\necho Version: 3.19\n", false, 0700);
  EXPECT_THAT(failure_of([&] { criu->version(); }), testing::HasSubstr("too old"));
  replace_text(scratch / "criu", "#!/bin/sh\necho Version: 4.2\n", false, 0700);
  EXPECT_EQ(criu->version(), "4.2");
  remove_tree(scratch / "criu");
  EXPECT_EQ(criu->version(), "4.2");
}

TEST(CriuLog, TheFirstRealErrorIsTheTellingOne) {
  EXPECT_EQ(telling_log_line("(0.1) Error (a.c:1): Can't setup RLIMIT_NOFILE\n"
                             "(0.1) Error (tun.c:85): tun: Unable to create tun: No such file\n"
                             "(0.2) Warn  (b.c:2): hmm\n"
                             "(0.3) Error (c.c:3): Can't dump file 5\n"
                             "(0.4) Error (d.c:4): Dumping FAILED.\n"),
            "Error (c.c:3): Can't dump file 5");
}

TEST(CriuLog, AHarmlessErrorIsNeverTheTellingOne) {
  const std::string harmless = "Error (a.c:1): rlimit: Can't setup RLIMIT_NOFILE\n";
  EXPECT_EQ(telling_log_line(harmless), "");
  EXPECT_EQ(telling_log_line("Segmentation fault\n" + harmless), "Segmentation fault");
}

class MemoryPlanTest : public PipelineTest {
 protected:
  MemoryPlanTest() {
    LocalStorage storage(IoMode::kSync, monitor_, {});
    const Snapshot snapshot = storage.open(CKPT_GOLDEN_SNAPSHOT, Trust::kAnyOwner);
    for (std::uint32_t i = 0; i < snapshot.manifest.streams.size(); ++i) {
      const StreamInfo& stream = snapshot.manifest.streams[i];
      files_[stream.name] = load_all(*snapshot.chunks.records,
                                     extents_of_stream(snapshot.chunks.extents, i), stream.bytes);
    }
  }

  CriuFiles files_;
};

TEST_F(MemoryPlanTest, GivesEachPageToExactlyOneSide) {
  const MemoryPlan plan = plan_memory(files_);
  ASSERT_FALSE(plan.pages_files.empty());
  EXPECT_FALSE(plan.file_pages.empty());
  for (const auto& [name, division] : plan.pages_files) {
    std::vector<PageRun> runs = division.by_criu;
    runs.insert(runs.end(), division.by_ckpt.begin(), division.by_ckpt.end());
    std::sort(runs.begin(), runs.end(), [](auto a, auto b) { return a.offset < b.offset; });
    std::uint64_t end = 0;
    for (const PageRun& run : runs) EXPECT_EQ(run.offset, std::exchange(end, end + run.bytes));
    EXPECT_EQ(end, files_.at(name).size());
  }
  for (const auto& [name, division] : plan_memory(files_).pages_files)
    EXPECT_TRUE(division.by_ckpt.empty()) << "CRIU still sees pages that ckpt took";
}

TEST_F(MemoryPlanTest, LeavesAllToCriuIfAPagemapHasAnUnknownField) {
  Data& pagemap = files_.lower_bound("pagemap-")->second;
  // {1: address, 2: pages, 4: flags, 9: unknown}
  for (const int byte : {8, 0, 0, 0, 0x08, 0, 0x10, 1, 0x20, 4, 0x48, 1})
    pagemap.push_back(std::byte(byte));
  const CriuFiles before = files_;
  EXPECT_TRUE(plan_memory(files_).pages_files.empty());
  EXPECT_TRUE(files_ == before);
}

}  // namespace
}  // namespace ckpt
