#include "core/criu/passed_descriptors.h"

#include <set>

#include "core/base/error.h"
#include "core/criu/image.h"

namespace ckpt {
namespace {

using namespace criu_image;

// The IDs of the sockets in which descriptors wait. Each packet's bytes follow its entry.
std::set<std::uint64_t> receivers_in(const CriuFiles& files) {
  std::set<std::uint64_t> found;
  const auto queues = files.find("sk-queues.img");
  if (queues == files.end()) return found;
  const auto after = [](Bytes bytes, std::size_t count) {
    return bytes.subspan(std::min(count, bytes.size()));
  };
  for (Bytes rest = after(queues->second, kMagicBytes); !rest.empty();) {
    const Bytes entry = entry_at(rest);
    const Numbers<SkPacketEntry> packet(message_in(entry));
    if (!children(message_in(entry), SkPacketEntry::kScm).empty())
      found.insert(packet[SkPacketEntry::kIdFor]);
    rest = after(rest.subspan(entry.size()), packet[SkPacketEntry::kLength]);
  }
  return found;
}

// The ID of each one's receiver, by its own.
std::map<std::uint64_t, std::uint64_t> senders_in(const CriuFiles& files) {
  const std::set<std::uint64_t> receivers = receivers_in(files);
  if (receivers.empty()) return {};
  std::map<std::uint64_t, std::uint64_t> receiver_at_inode;
  std::map<std::uint64_t, std::uint64_t> peer_inode_of;
  for (const Bytes entry : entries_of(files.at("files.img"))) {
    for (const Message& socket : children(message_in(entry), FileEntry::kUsk)) {
      using enum UnixSkEntry;
      const Numbers<UnixSkEntry> field(socket);
      peer_inode_of[field[kId]] = field[kPeer];
      if (receivers.contains(field[kId])) receiver_at_inode[field[kIno]] = field[kId];
    }
  }
  std::map<std::uint64_t, std::uint64_t> senders;
  for (const auto& [id, peer] : peer_inode_of) {
    if (receiver_at_inode.contains(peer)) senders[id] = receiver_at_inode[peer];
  }
  return senders;
}

std::set<std::string> tables_with(std::uint64_t id, const CriuFiles& files) {
  std::set<std::string> found;
  for (const auto& [name, image] : files) {
    if (!name.starts_with("fdinfo-") || image.size() <= kMagicBytes) continue;
    for (const Bytes entry : entries_of(image)) {
      if (Numbers<FdinfoEntry>(message_in(entry))[FdinfoEntry::kId] == id) found.insert(name);
    }
  }
  return found;
}

}  // namespace

bool describes_passed_descriptors(const std::string& name) {
  return name == "files.img" || name == "sk-queues.img" || name.starts_with("fdinfo-");
}

void check_passed_descriptors(const CriuFiles& files) {
  const auto senders = senders_in(files);
  for (const auto& [sender, receiver] : senders) {
    if (!senders.contains(receiver) || senders.at(receiver) != sender ||
        tables_with(sender, files) == tables_with(receiver, files)) {
      continue;
    }
    throw Error(Outcome::kUndone,
                "two of the job's processes were passing each other descriptors over one socket, "
                "which CRIU would mix up",
                "Run the command again when they have received them.", ErrorId::kJobChanged);
  }
}

void put_senders_last(CriuFiles& files) {
  const auto senders = senders_in(files);
  if (senders.empty()) return;
  std::vector<std::byte>& table = files.at("files.img");
  std::vector<Bytes> entries = entries_of(table);
  std::stable_partition(entries.begin(), entries.end(), [&](Bytes entry) {
    return !senders.contains(Numbers<FileEntry>(message_in(entry))[FileEntry::kId]);
  });
  std::vector<std::byte> sorted(table.begin(), table.begin() + kMagicBytes);
  for (const Bytes entry : entries) append_entry(sorted, entry.subspan(4));
  table = std::move(sorted);
}

}  // namespace ckpt
