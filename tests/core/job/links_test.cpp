#include "core/job/group/links.h"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include "core/base/error.h"
#include "core/job/group/address_book.h"

namespace ckpt {
namespace {

// Two nodes with one connection, whose numbers are about to wrap around.
class TwoParts : public testing::Test {
 protected:
  TwoParts() {
    parts[0].ends.push_back({{.inode = 1, .ends = ends}, {UINT32_MAX - 5, 10, 70}});
    parts[1].ends.push_back({{.inode = 2, .ends = ends.mirrored()}, {70, 70, 3}});
    parts[1].ports = {7000};
  }

  // How many links node 0 has, or -1 if the save must be repeated.
  int outcome() const {
    try {
      return static_cast<int>(pair_ends(parts, addresses).at(0).size());
    } catch (const Error& error) {
      EXPECT_EQ(error.id(), ErrorId::kJobChanged);
      return -1;
    }
  }

  const std::vector<std::string> addresses = {"192.0.2.1", "192.0.2.2"};
  const TcpEnds ends{{addresses[0], 40000, SOCK_STREAM}, {addresses[1], 7000, SOCK_STREAM}};
  std::vector<DumpedPart> parts{2};
};

TEST_F(TwoParts, FitOnlyIfTheReceiverIsWithinWhatTheSenderHasKeptAndSent) {
  for (const auto& [received, links] :
       {std::pair{UINT32_MAX - 6, -1}, {UINT32_MAX - 5, 1}, {0, 1}, {10, 1}, {11, -1}}) {
    parts[1].ends[0].position.received_to = received;
    EXPECT_EQ(outcome(), links) << received;
  }
}

TEST_F(TwoParts, AnEndWithoutItsOtherIsJudgedByWhereThatIs) {
  parts[1].ends.clear();
  EXPECT_EQ(outcome(), 0) << "another program has it";
  parts[0].ends[0].position.has_all_input = true;
  EXPECT_EQ(outcome(), 1) << "it has been closed";
  parts[0].ends[0].position = {.is_opening = true};
  EXPECT_EQ(outcome(), -1) << "it does not exist yet";
  parts[0].ends[0].position = {};
  parts[1].ownerless = {ends.mirrored()};
  EXPECT_EQ(outcome(), -1) << "it has not been accepted";
  parts[0].ends.clear();
  EXPECT_EQ(outcome(), -1) << "nor has the sender waited for that";
  parts[1].ports.clear();
  EXPECT_EQ(outcome(), 0) << "it is between other programs";
}

TEST(AddressBook, AnAddressMeansTheNodeThatHadItFirst) {
  EXPECT_EQ(connection_lines({{{"a", "b"}, {7}}, {{"b", "a"}, {7}}}, {"c", "d"}),
            "a 7 c\nb 7 d\nb 7 c\na 7 d\n");
}

}  // namespace
}  // namespace ckpt
