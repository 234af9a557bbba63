#include "core/tracker/session/push_buffer.h"

#include <gtest/gtest.h>

#include <vector>

namespace ckpt::tracker::push_buffer {
namespace {

// As driver 580 sends them to an H200.
const std::vector<Word> kFirstOrders = {
    0x28, 0,          0x2002297e, 0x7fbf, 0xfb754700, 0x200426c0, 2,        0x460fff0, 0x29,
    0,    0x20032d00, 0,          1,      1,          0x20012144, 0x424684, 0x200426c0};

TEST(PushBuffer, TheTrapSetupLeavesOutTheSemaphoreWithinIt) {
  EXPECT_EQ(find_trap_setup(kFirstOrders),
            (TrapSetup{0x2002297e, 0x7fbf, 0xfb754700, 0x20032d00, 0, 1, 1, 0x20012144, 0x424684}));
}

TEST(PushBuffer, OtherOrdersAreNoTrapSetup) {
  EXPECT_FALSE(find_trap_setup(std::span(kFirstOrders).first(15)));
  for (const std::size_t changed : {2, 10, 14}) {
    std::vector<Word> orders = kFirstOrders;
    ++orders[changed];
    EXPECT_FALSE(find_trap_setup(orders));
  }
}

TEST(PushBuffer, ACopyIsSpeltAsTheDriverDoes) {
  EXPECT_EQ(inline_copy(0x7f6742801000, {7}),
            (InlineCopy{0x20022062, 0x7f67, 0x42801000, 0x20022060, 0x40, 1, 0x2001206c, 0x41,
                        0x6010206d, 7}));
}

}  // namespace
}  // namespace ckpt::tracker::push_buffer
