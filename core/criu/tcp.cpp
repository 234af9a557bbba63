#include "core/criu/tcp.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <map>
#include <optional>

#include "core/base/error.h"
#include "core/criu/image_edit.h"
#include "core/os/ip_address.h"

namespace ckpt {

namespace {

using namespace criu_image;

// Port and address of one end, then of the other. Of an address, the last word is enough, and is
// the same in both spellings of an IPv4 one.
using Ends = std::array<std::uint64_t, 4>;

struct Connection {
  Ends ends{};
  std::uint64_t inode = 0;
  std::uint64_t state = 0;

  Ends mirrored() const { return {ends[2], ends[3], ends[0], ends[1]}; }
  std::string file() const { return fmt::format("tcp-stream-{:x}.img", inode); }
  bool has_shut_down() const {
    return state == TCP_FIN_WAIT1 || state == TCP_FIN_WAIT2 || state == TCP_LAST_ACK ||
           state == TCP_CLOSING;
  }
};

std::optional<Connection> connection_in(Message entry) {
  for (const Message& socket : children(entry, FileEntry::kIsk)) {
    using enum InetSkEntry;
    const Numbers<InetSkEntry> field(socket);
    if (field[kProto] == IPPROTO_TCP && field[kDstPort] != 0) {
      return Connection{{field[kSrcPort], field[kSrcAddr], field[kDstPort], field[kDstAddr]},
                        field[kIno],
                        field[kState]};
    }
  }
  return std::nullopt;
}

std::map<Ends, Connection> connections_in(const CriuFiles& files) {
  std::map<Ends, Connection> found;
  for (const Message& entry : messages_of(files, "files.img")) {
    if (const auto connection = connection_in(entry)) found[connection->ends] = *connection;
  }
  return found;
}

std::string closed(Message entry) {
  using enum InetSkEntry;
  constexpr std::uint32_t kBothDirections = 3;
  Edit<InetSkEntry> socket(child(entry, FileEntry::kIsk));
  socket.set(kState, TCP_CLOSE).set(kSrcPort, 0).set(kDstPort, 0).set(kShutdown, kBothDirections);
  return Edit<FileEntry>(entry).set(FileEntry::kIsk, socket.text()).text();
}

// One end's file: a message, the bytes that it has received, and those that it keeps to send.
struct Queues {
  Queues(const Connection& connection, const CriuFiles& files)
      : image(files.at(connection.file())),
        header(message_in(first_entry_of(image))),
        numbers(header) {
    const Bytes bytes = image.subspan(kMagicBytes + first_entry_of(image).size());
    const std::uint64_t received_bytes = numbers[TcpStreamEntry::kInqLen];
    if (bytes.size() != received_bytes + numbers[TcpStreamEntry::kOutqLen]) throw NotUnderstood();
    received = bytes.first(received_bytes);
    kept = bytes.subspan(received_bytes);
    // A queue's sequence number is that of its end, counts a FIN, and wraps around.
    end = static_cast<std::uint32_t>(numbers[TcpStreamEntry::kOutqSeq]) -
          (connection.has_shut_down() ? 1 : 0);
  }

  // How many of the kept bytes `receiver` has too. Negative if it lacks some before them.
  std::int32_t delivered_to(const Queues& receiver) const {
    return static_cast<std::int32_t>(receiver.numbers[TcpStreamEntry::kInqSeq] - end + kept.size());
  }

  std::vector<std::byte> rebuilt(const Edit<TcpStreamEntry>& edit,
                                 std::initializer_list<Bytes> queues) const {
    std::vector<std::byte> file(image.begin(), image.begin() + kMagicBytes);
    append_entry(file, text_bytes(edit.text()));
    for (const Bytes queue : queues) file.insert(file.end(), queue.begin(), queue.end());
    return file;
  }

  Bytes image;
  Message header;
  Numbers<TcpStreamEntry> numbers;
  Bytes received;
  Bytes kept;
  std::uint32_t end = 0;
};

void deliver(const Connection& sender, const Connection& receiver, CriuFiles& files) {
  using enum TcpStreamEntry;
  const Queues out(sender, files);
  const Queues in(receiver, files);
  const auto delivered = static_cast<std::size_t>(out.delivered_to(in));
  if (out.numbers[kUnsqLen] == 0 || delivered > out.kept.size() || sender.inode == receiver.inode)
    return;
  const Bytes rest = out.kept.subspan(delivered);
  Edit<TcpStreamEntry> emptied(out.header);
  emptied.set(kOutqLen, 0).set(kUnsqLen, 0).set(kSndWnd, 0);
  Edit<TcpStreamEntry> filled(in.header);
  filled.set(kInqLen, in.received.size() + rest.size()).set(kInqSeq, out.end);
  filled.set(kRcvWup, out.end).set(kRcvWnd, 0);
  files[receiver.file()] = in.rebuilt(filled, {in.received, rest, in.kept});
  files[sender.file()] = out.rebuilt(emptied, {out.received});
}

// CRIU has one word for an address of IPv4 and four for IPv6, as they lie in memory.
using Words = std::vector<std::uint32_t>;

Words words_in(Message socket, InetSkEntry field) {
  Words words;
  for (protozero::pbf_message<InetSkEntry> reader(socket);
       reader.next(field, protozero::pbf_wire_type::varint);)
    words.push_back(reader.get_uint32());
  if (words.size() != 1 && words.size() != 4) throw NotUnderstood();
  return words;
}

std::string address_in(Message socket, InetSkEntry field) {
  const Words words = words_in(socket, field);
  return ip_text(words.size() == 1 ? AF_INET : AF_INET6, words.data());
}

std::string with_addresses(Message socket, const std::string& near, const std::string& far) {
  using enum InetSkEntry;
  Edit<InetSkEntry> edit(socket);
  for (const auto& [field, address] : {std::pair(kSrcAddr, near), std::pair(kDstAddr, far)}) {
    Words words = words_in(socket, field);
    const bool is_mapped = words.size() > 1 && !is_ipv6(address);
    const std::string bytes = ip_bytes(is_mapped ? "::ffff:" + address : address);
    if (bytes.size() != words.size() * sizeof words[0]) throw NotUnderstood();
    std::memcpy(words.data(), bytes.data(), bytes.size());
    edit.erase(field);
    for (const std::uint32_t word : words) edit.add(field, word);
  }
  return edit.text();
}

std::map<std::uint64_t, TcpEnds> by_inode(const std::vector<NodeLink>& links) {
  std::map<std::uint64_t, TcpEnds> found;
  for (const NodeLink& link : links) found[link.inode] = link.ends;
  return found;
}

TcpPosition position_of(const Connection& connection, const CriuFiles& files) {
  using enum TcpStreamEntry;
  const std::uint64_t state = connection.state;
  if (state == TCP_SYN_SENT) return {.is_opening = true};
  const Queues queues(connection, files);
  const auto number = [&](TcpStreamEntry field) {
    return static_cast<std::uint32_t>(queues.numbers[field]);
  };
  return {
      .kept_from = state == TCP_FIN_WAIT2 ? number(kOutqSeq) : queues.end - number(kOutqLen),
      .sent_to = number(kUnsqLen) > 0 ? queues.end - number(kUnsqLen) : number(kOutqSeq),
      .received_to = number(kInqSeq),
      .has_all_input = state == TCP_CLOSE_WAIT || state == TCP_LAST_ACK || state == TCP_CLOSING};
}

}  // namespace

std::map<std::uint64_t, TcpPosition> tcp_positions(const CriuFiles& files) {
  std::map<std::uint64_t, TcpPosition> positions;
  for (const Message& entry : messages_of(files, "files.img")) {
    const std::optional<Connection> connection = connection_in(entry);
    if (connection && (connection->state == TCP_SYN_SENT || files.contains(connection->file())))
      positions[connection->inode] = position_of(*connection, files);
  }
  return positions;
}

void move_sockets(CriuFiles& files, const NewAddresses& addresses) {
  const std::map<std::uint64_t, TcpEnds> links = by_inode(addresses.links);
  const auto moved = [&](const std::string& address) {
    return addresses.own.contains(address) ? addresses.own.at(address) : address;
  };
  change_files(files, FileEntry::kIsk, [&](Message socket) -> Replacement {
    using enum InetSkEntry;
    const Numbers<InetSkEntry> field(socket);
    if (const auto link = links.find(field[kIno]); link != links.end())
      return with_addresses(socket, link->second.near.address, link->second.far.address);
    const bool is_connection = field[kProto] == IPPROTO_TCP && field[kDstPort] != 0;
    if (!is_connection && addresses.own.empty()) return std::nullopt;
    std::string near = moved(address_in(socket, kSrcAddr));
    std::string far = moved(address_in(socket, kDstAddr));
    if (is_connection && (is_foreign_address(near) || is_foreign_address(far)))
      near = far = is_ipv6(near) ? "::1" : "127.0.0.1";
    return with_addresses(socket, near, far);
  });
}

void check_inner_connections(const CriuFiles& files) {
  const std::map<Ends, Connection> connections = connections_in(files);
  for (const auto& [ends, sender] : connections) {
    const auto receiver = connections.find(sender.mirrored());
    if (receiver == connections.end()) continue;
    if (sender.state == TCP_CLOSE && receiver->second.state == TCP_CLOSE) continue;
    // The kernel goes on delivering while CRIU reads first one end and then the other.
    if (files.contains(sender.file()) && files.contains(receiver->second.file()) &&
        Queues(sender, files).delivered_to(Queues(receiver->second, files)) >= 0)
      continue;
    throw Error(Outcome::kUndone,
                fmt::format("the job's connection from port {} to its own port {} changed while "
                            "it was being saved",
                            ends[0], ends[2]),
                "Run the command again, or quieten the job with --before.", ErrorId::kJobChanged);
  }
}

void mend_connections(CriuFiles& files, const std::vector<NodeLink>& links) {
  const std::map<std::uint64_t, TcpEnds> kept = by_inode(links);
  const std::map<Ends, Connection> connections = connections_in(files);
  change_messages(files, "files.img", [&](Message entry) -> Replacement {
    const std::optional<Connection> connection = connection_in(entry);
    if (!connection || connections.contains(connection->mirrored()) ||
        kept.contains(connection->inode))
      return std::nullopt;
    return closed(entry);
  });
  for (const auto& [ends, sender] : connections) {
    const auto receiver = connections.find(sender.mirrored());
    if (receiver != connections.end() && files.contains(sender.file()))
      deliver(sender, receiver->second, files);
  }
}

}  // namespace ckpt
