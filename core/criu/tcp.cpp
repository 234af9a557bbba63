#include "core/criu/tcp.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <map>
#include <optional>

#include "core/base/error.h"
#include "core/criu/image.h"

namespace ckpt {

namespace {

using namespace criu_image;

// Port and address of one end, then of the other. Of an address, the last word is enough, and is
// the same in both spellings of an IPv4 one.
using Ends = std::array<std::uint64_t, 4>;

struct Connection {
  Ends ends{};
  std::uint64_t inode = 0;

  Ends mirrored() const { return {ends[2], ends[3], ends[0], ends[1]}; }
};

std::optional<Connection> connection_in(Bytes entry) {
  for (const Message& socket : children(message_in(entry), FileEntry::kIsk)) {
    using enum InetSkEntry;
    const Numbers<InetSkEntry> field(socket);
    if (field[kProto] == IPPROTO_TCP && field[kDstPort] != 0) {
      return Connection{{field[kSrcPort], field[kSrcAddr], field[kDstPort], field[kDstAddr]},
                        field[kIno]};
    }
  }
  return std::nullopt;
}

std::map<Ends, Connection> connections_in(Bytes file_table) {
  std::map<Ends, Connection> found;
  for (const Bytes entry : entries_of(file_table)) {
    if (const auto connection = connection_in(entry)) found[connection->ends] = *connection;
  }
  return found;
}

std::string closed(Bytes entry) {
  constexpr std::uint32_t kBothDirections = 3;
  std::string socket = children(message_in(entry), FileEntry::kIsk)[0].to_string();
  // Of a repeated field the last one counts.
  protozero::pbf_builder<InetSkEntry> changes(socket);
  changes.add_uint32(InetSkEntry::kState, TCP_CLOSE);
  changes.add_uint32(InetSkEntry::kSrcPort, 0);
  changes.add_uint32(InetSkEntry::kDstPort, 0);
  changes.add_uint32(InetSkEntry::kShutdown, kBothDirections);

  const Numbers<FileEntry> original(message_in(entry));
  std::string message;
  protozero::pbf_builder<FileEntry> file(message);
  file.add_uint64(FileEntry::kType, original[FileEntry::kType]);
  file.add_uint64(FileEntry::kId, original[FileEntry::kId]);
  file.add_message(FileEntry::kIsk, socket);
  return message;
}

std::optional<Numbers<TcpStreamEntry>> queues_of(const Connection& connection,
                                                 const CriuFiles& files) {
  const auto file = files.find(fmt::format("tcp-stream-{:x}.img", connection.inode));
  if (file == files.end()) return std::nullopt;
  return Numbers<TcpStreamEntry>(message_in(first_entry_of(file->second)));
}

// Whether the receiver has all that the sender no longer keeps. A queue's sequence number is that
// of its end, and wraps around.
bool is_gapless(const Numbers<TcpStreamEntry>& sender, const Numbers<TcpStreamEntry>& receiver) {
  using enum TcpStreamEntry;
  const std::uint64_t acknowledged = sender[kOutqSeq] - sender[kOutqLen];
  return static_cast<std::int32_t>(receiver[kInqSeq] - acknowledged) >= 0;
}

}  // namespace

void check_inner_connections(const CriuFiles& files) {
  const auto table = files.find("files.img");
  if (table == files.end()) return;
  const std::map<Ends, Connection> connections = connections_in(table->second);
  for (const auto& [ends, sender] : connections) {
    const auto receiver = connections.find(sender.mirrored());
    if (receiver == connections.end()) continue;
    const auto out = queues_of(sender, files);
    const auto in = queues_of(receiver->second, files);
    // The kernel goes on delivering while CRIU reads first one end and then the other.
    if (out && in && is_gapless(*out, *in)) continue;
    throw Error(Outcome::kUndone,
                fmt::format("the job's connection from port {} to its own port {} changed while "
                            "it was being saved",
                            ends[0], ends[2]),
                "Run the command again, or quieten the job with --before.");
  }
}

std::vector<std::byte> without_outer_connections(Bytes file_table) {
  const std::map<Ends, Connection> connections = connections_in(file_table);
  std::vector<std::byte> image(file_table.begin(), file_table.begin() + kMagicBytes);
  for (const Bytes entry : entries_of(file_table)) {
    const std::optional<Connection> connection = connection_in(entry);
    if (connection && !connections.contains(connection->mirrored())) {
      append_entry(image, text_bytes(closed(entry)));
    } else {
      append_entry(image, entry.subspan(4));
    }
  }
  return image;
}

}  // namespace ckpt
