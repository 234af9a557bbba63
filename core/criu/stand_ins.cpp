#include "core/criu/stand_ins.h"

#include <fmt/core.h>

#include "core/criu/image_edit.h"

namespace ckpt {
namespace {

using namespace criu_image;

constexpr std::uint64_t kRegularFile = 1;  // of fd_types

std::string name_of(std::size_t position) { return fmt::format("ckpt-stand-in-{}", position); }

// CRIU takes an inherited descriptor for a regular file without looking at it.
std::string regular_file(std::uint64_t id, const std::string& name) {
  Edit<FownEntry> no_owner;
  for (const FownEntry field : {FownEntry::kUid, FownEntry::kEuid, FownEntry::kSignum,
                                FownEntry::kPidType, FownEntry::kPid})
    no_owner.set(field, 0);
  using enum RegFileEntry;
  Edit<RegFileEntry> file;
  file.set(kId, id).set(kFlags, 0).set(kPos, 0).set(kFown, no_owner.text()).set(kName, "/" + name);
  Edit<FileEntry> entry;
  entry.set(FileEntry::kType, kRegularFile).set(FileEntry::kId, id);
  return entry.set(FileEntry::kReg, file.text()).text();
}

void replace_descriptors(CriuFiles& files, const std::vector<StandIns::ForDescriptor>& wanted) {
  std::map<pid_t, std::map<int, std::uint64_t>> ids;
  std::map<std::uint64_t, std::string> names;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const auto [pid, fd, ours] = wanted[i];
    if (!ids.contains(pid)) ids[pid] = file_ids_of(files, pid);
    if (!ids[pid].contains(fd)) throw NotUnderstood();
    names.try_emplace(ids[pid][fd], name_of(i));
  }
  change_messages(files, "files.img", [&](Message entry) -> Replacement {
    const auto name = names.find(Numbers<FileEntry>(entry)[FileEntry::kId]);
    if (name == names.end()) return std::nullopt;
    return regular_file(name->first, name->second);
  });
  // CRIU would make a deleted file again, or take the PID of the ended process that one is about.
  change_messages(files, "remap-fpath.img", [&](Message remap) {
    const std::uint64_t id = Numbers<RemapFilePathEntry>(remap)[RemapFilePathEntry::kOrigId];
    return names.contains(id) ? Replacement("") : std::nullopt;
  });
  for (const auto& [name, image] : files) {
    if (!name.starts_with("fdinfo-")) continue;
    change_messages(files, name, [&](Message entry) -> Replacement {
      if (!names.contains(Numbers<FdinfoEntry>(entry)[FdinfoEntry::kId])) return std::nullopt;
      return Edit<FdinfoEntry>(entry).set(FdinfoEntry::kType, kRegularFile).text();
    });
  }
}

}  // namespace

std::map<std::string, int> StandIns::inherited() const {
  std::map<std::string, int> all = by_name;
  for (std::size_t i = 0; i < by_descriptor.size(); ++i) all[name_of(i)] = by_descriptor[i].ours;
  return all;
}

void put_in_stand_ins(CriuFiles& files, const StandIns& stand_ins) {
  if (!stand_ins.by_descriptor.empty()) replace_descriptors(files, stand_ins.by_descriptor);
  if (stand_ins.paths.empty()) return;
  change_files(files, FileEntry::kReg, [&](Message file) -> Replacement {
    using enum RegFileEntry;
    const auto path = stand_ins.paths.find(child(file, kName).to_string());
    if (path == stand_ins.paths.end()) return std::nullopt;
    return Edit<RegFileEntry>(file).set(kName, path->second).erase(kExt).text();
  });
}

std::map<int, std::uint64_t> file_ids_of(const CriuFiles& files, pid_t pid) {
  std::map<int, std::uint64_t> found;
  for (const Message& ids : messages_of(files, fmt::format("ids-{}.img", pid))) {
    const std::uint64_t table = Numbers<TaskKobjIdsEntry>(ids)[TaskKobjIdsEntry::kFilesId];
    for (const Message& entry : messages_of(files, fmt::format("fdinfo-{}.img", table))) {
      const Numbers<FdinfoEntry> descriptor(entry);
      found[static_cast<int>(descriptor[FdinfoEntry::kFd])] = descriptor[FdinfoEntry::kId];
    }
  }
  return found;
}

}  // namespace ckpt
