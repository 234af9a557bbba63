#include "core/os/lock_file.h"

#include <gtest/gtest.h>

#include <thread>

#include "tests/support/data.h"

namespace ckpt {
namespace {

TEST(LockFile, ASweepTakesOnlyWhatNobodyHolds) {
  const Scratch scratch;
  const Path path = scratch / "lock";
  replace_text(path, "");
  LockFile::sweep(path);
  EXPECT_FALSE(std::filesystem::exists(path));

  const std::jthread sweeper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) LockFile::sweep(path);
  });
  for (int i = 0; i < 2000; ++i) {
    const std::optional<LockFile> lock = LockFile::try_acquire(path);
    ASSERT_TRUE(lock) << i;
    ASSERT_TRUE(LockFile::is_held(path)) << i;
    ASSERT_FALSE(LockFile::try_acquire(path)) << i;
  }
}

}  // namespace
}  // namespace ckpt
