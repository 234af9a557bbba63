#include "core/criu/tcp.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <map>
#include <optional>
#include <protozero/pbf_writer.hpp>

#include "core/base/error.h"
#include "core/criu/image.h"

// The field numbers are those of CRIU's images/fdinfo.proto, sk-inet.proto and tcp-stream.proto.
namespace ckpt {

namespace {

using namespace criu_image;

constexpr std::uint32_t kInetSocketField = 4;

// Port and address of one end, then of the other. Of an address, the last word is enough, and is
// the same in both spellings of an IPv4 one.
using Ends = std::array<std::uint64_t, 4>;

struct Connection {
  Ends ends{};
  std::uint64_t inode = 0;

  Ends mirrored() const { return {ends[2], ends[3], ends[0], ends[1]}; }
};

std::optional<Connection> connection_in(Bytes entry) {
  for (const Message& socket : children(message_in(entry), kInetSocketField)) {
    const auto field = numbers_in<12>(socket);
    if (field[5] == IPPROTO_TCP && field[8] != 0) {
      return Connection{{field[7], field[11], field[8], field[12]}, field[2]};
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
  std::string socket = children(message_in(entry), kInetSocketField)[0].data().to_string();
  // Of a repeated field the last one counts: state, both ports, and shutdown.
  protozero::pbf_writer changes(socket);
  changes.add_uint32(6, TCP_CLOSE);
  changes.add_uint32(7, 0);
  changes.add_uint32(8, 0);
  changes.add_uint32(19, kBothDirections);

  const auto [others, type, id] = numbers_in<2>(message_in(entry));
  std::string message;
  protozero::pbf_writer file(message);
  file.add_uint64(1, type);
  file.add_uint64(2, id);
  file.add_message(kInetSocketField, socket);
  return message;
}

// {1: bytes received and unread, 2: sequence after them, 3: bytes unacknowledged, 4: after those}
std::optional<std::array<std::uint64_t, 5>> queues_of(const Connection& connection,
                                                      const CriuFiles& files) {
  const auto file = files.find(fmt::format("tcp-stream-{:x}.img", connection.inode));
  if (file == files.end()) return std::nullopt;
  return numbers_in<4>(message_in(first_entry_of(file->second)));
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
    if (out && in && static_cast<std::int32_t>((*in)[2] - ((*out)[4] - (*out)[3])) >= 0) continue;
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
