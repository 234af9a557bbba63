#include "core/os/orphaned_memory.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <array>

namespace ckpt {
namespace {

// That our own process lives on stands for another thread's read, which keeps the memory too.
TEST(OrphanedMemory, StartsNoReadOnceItHasLetGo) {
  if (!OrphanedMemory::is_possible()) GTEST_SKIP() << "needs userfaultfd";
  const std::array kept = {std::byte{7}};
  const auto address = reinterpret_cast<std::uintptr_t>(kept.data());
  const OrphanedMemory memory(open_file("/proc/self/mem", O_RDONLY), address);
  std::array<std::byte, 1> found{};
  EXPECT_TRUE(memory.read(address, found));
  EXPECT_EQ(found, kept);
  memory.let_go();
  EXPECT_FALSE(memory.read(address, found));
}

}  // namespace
}  // namespace ckpt
