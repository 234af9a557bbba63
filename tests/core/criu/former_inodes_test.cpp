#include "core/criu/former_inodes.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/sysmacros.h>

#include "core/criu/image_edit.h"
#include "tests/support/streams.h"

namespace ckpt {
namespace {

using namespace criu_image;

constexpr std::uint64_t kFrozenSeconds = 1'800'000'000;
constexpr unsigned kMinor = 300;
constexpr std::uint64_t kHour = 3600;

class FormerInodesTest : public PipelineTest {
 protected:
  void hold(std::uint64_t number, std::uint64_t age_seconds,
            const std::string& name = "/dev/shm/torch_1_2_3") {
    const std::uint64_t id = ++ids_;
    const std::uint64_t ghost = id + 25;
    append("files.img",
           Edit<FileEntry>()
               .set(FileEntry::kId, id)
               .set(FileEntry::kReg, Edit<RegFileEntry>().set(RegFileEntry::kName, name).text()));
    using enum RemapFilePathEntry;
    append("remap-fpath.img",
           Edit<RemapFilePathEntry>().set(kOrigId, id).set(kRemapId, ghost).set(kRemapType, 1));
    using enum GhostFileEntry;
    const auto made = Edit<Timeval>().set(Timeval::kTvSec, kFrozenSeconds - age_seconds);
    append(fmt::format("ghost-file-{:x}.img", ghost),
           Edit<GhostFileEntry>().set(kDev, kMinor).set(kIno, number).set(kMtim, made.text()));
  }

  std::uint64_t count_to_skip(ino_t last, unsigned minor = kMinor) {
    const FormerInodes inodes(
        pipeline_, files_, [&](const std::string& name) { return files_.at(name); },
        kFrozenSeconds * 1'000'000'000);
    return inodes.count_to_skip(makedev(0, minor), last);
  }

 private:
  void append(const std::string& name, const auto& message) {
    append_entry(files_.try_emplace(name, kMagicBytes).first->second, text_bytes(message.text()));
  }

  CriuFiles files_;
  std::uint64_t ids_ = 0;
};

TEST_F(FormerInodesTest, NearNumbersAreSkippedOnAnyDevice) {
  hold(30'000, 1);
  hold(15'000, 1);
  EXPECT_EQ(count_to_skip(2), 29'998U);
  EXPECT_EQ(count_to_skip(2, kMinor + 1), 29'998U);
  EXPECT_EQ(count_to_skip(29'999), 1U);
  EXPECT_EQ(count_to_skip(30'000), 0U);
  EXPECT_EQ(count_to_skip(90'000), 0U);
}

TEST_F(FormerInodesTest, ADistantNumberIsSkippedOnlyForALastingTensorOfTheSameDevice) {
  hold(9'000'000, 1);
  EXPECT_EQ(count_to_skip(0), 0U);
  hold(500'000, kHour);
  hold(500'100, 1);
  EXPECT_EQ(count_to_skip(0), 500'100U);
  EXPECT_EQ(count_to_skip(0, kMinor + 1), 0U);
}

TEST_F(FormerInodesTest, OtherDeletedFilesCostNothing) {
  hold(10, kHour, "/dev/shm/sem.abcdef");
  hold(20, kHour, "/tmp/torch_1_2_3");
  EXPECT_EQ(count_to_skip(2), 0U);
}

}  // namespace
}  // namespace ckpt
