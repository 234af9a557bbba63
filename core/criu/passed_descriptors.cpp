#include "core/criu/passed_descriptors.h"

#include <set>

#include "core/base/error.h"
#include "core/criu/image.h"

namespace ckpt {
namespace {

using namespace criu_image;

// The IDs of the files that wait, by that of their socket.
using Waiting = std::map<std::uint64_t, std::set<std::uint64_t>>;

// Each packet's bytes follow its entry.
Waiting waiting_in(const CriuFiles& files) {
  Waiting found;
  const auto queues = files.find("sk-queues.img");
  if (queues == files.end()) return found;
  const auto after = [](Bytes bytes, std::size_t count) {
    return bytes.subspan(std::min(count, bytes.size()));
  };
  for (Bytes rest = after(queues->second, kMagicBytes); !rest.empty();) {
    const Bytes entry = entry_at(rest);
    const Numbers<SkPacketEntry> packet(message_in(entry));
    protozero::pbf_message<ScmEntry> rights(child(message_in(entry), SkPacketEntry::kScm));
    while (rights.next(ScmEntry::kRights, protozero::pbf_wire_type::varint))
      found[packet[SkPacketEntry::kIdFor]].insert(rights.get_uint32());
    rest = after(rest.subspan(entry.size()), packet[SkPacketEntry::kLength]);
  }
  return found;
}

// The ID of each one's receiver, by its own.
std::map<std::uint64_t, std::uint64_t> senders_in(const CriuFiles& files, const Waiting& waiting) {
  if (waiting.empty()) return {};
  std::map<std::uint64_t, std::uint64_t> receiver_at_inode;
  std::map<std::uint64_t, std::uint64_t> peer_inode_of;
  for (const Bytes entry : entries_of(files.at("files.img"))) {
    for (const Message& socket : children(message_in(entry), FileEntry::kUsk)) {
      using enum UnixSkEntry;
      const Numbers<UnixSkEntry> field(socket);
      peer_inode_of[field[kId]] = field[kPeer];
      if (waiting.contains(field[kId])) receiver_at_inode[field[kIno]] = field[kId];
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

// Adds the other ends of the pipes and sockets among `ids`, which CRIU makes along with them.
std::set<std::uint64_t> with_other_ends(std::set<std::uint64_t> ids, const CriuFiles& files) {
  // Both kinds are inode numbers, of which pipes and sockets have one series.
  std::map<std::uint64_t, std::uint64_t> own_inode_of;
  std::set<std::uint64_t> joined_inodes;
  for (const Bytes entry : entries_of(files.at("files.img"))) {
    const Message file = message_in(entry);
    const std::uint64_t id = Numbers<FileEntry>(file)[FileEntry::kId];
    const auto pipe = Numbers<PipeEntry>(child(file, FileEntry::kPipe))[PipeEntry::kPipeId];
    const Numbers<UnixSkEntry> socket(child(file, FileEntry::kUsk));
    own_inode_of[id] = pipe != 0 ? pipe : socket[UnixSkEntry::kIno];
    if (ids.contains(id)) joined_inodes.insert(pipe != 0 ? pipe : socket[UnixSkEntry::kPeer]);
  }
  for (const auto& [id, inode] : own_inode_of) {
    if (inode != 0 && joined_inodes.contains(inode)) ids.insert(id);
  }
  return ids;
}

Error still_passing(const std::string& what) {
  return {Outcome::kUndone, what, "Run the command again when they have been received.",
          ErrorId::kJobChanged};
}

}  // namespace

bool describes_passed_descriptors(const std::string& name) {
  return name == "files.img" || name == "sk-queues.img" || name.starts_with("fdinfo-");
}

void check_passed_descriptors(const CriuFiles& files) {
  const Waiting waiting = waiting_in(files);
  const auto senders = senders_in(files, waiting);
  for (const auto& [sender, receiver] : senders) {
    const std::set<std::string> tables = tables_with(sender, files);
    if (senders.contains(receiver) && senders.at(receiver) == sender &&
        tables != tables_with(receiver, files)) {
      throw still_passing(
          "two of the job's processes were passing each other descriptors over one socket, which "
          "CRIU would mix up");
    }
    for (const std::uint64_t id : with_other_ends(waiting.at(receiver), files)) {
      const std::set<std::string> holders = tables_with(id, files);
      if (holders.empty() || holders == tables) continue;
      throw still_passing(
          "a process of the job was passing descriptors that it shares with another, which CRIU "
          "could lose");
    }
  }
}

void put_senders_last(CriuFiles& files) {
  const auto senders = senders_in(files, waiting_in(files));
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
