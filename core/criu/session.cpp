#include "core/criu/session.h"

#include <map>
#include <set>

#include "core/criu/image_edit.h"

namespace ckpt {

using namespace criu_image;

namespace {

// A terminal that has hung up has none, and CRIU demands them for its stand-in.
void give_settings(Edit<TtyInfoEntry>& terminal) {
  constexpr int kControlCharacters = 19;
  std::string modes;
  protozero::pbf_builder<TermiosEntry> builder(modes);
  using enum TermiosEntry;
  for (const TermiosEntry field : {kIflag, kOflag, kCflag, kLflag, kLine, kIspeed, kOspeed})
    builder.add_uint32(field, 0);
  for (int i = 0; i < kControlCharacters; ++i) builder.add_uint32(kCc, 0);
  using enum WinsizeEntry;
  const std::string size =
      Edit<WinsizeEntry>().set(kRow, 0).set(kCol, 0).set(kXpixel, 0).set(kYpixel, 0).text();
  terminal.set(TtyInfoEntry::kTermios, modes).set(TtyInfoEntry::kTermiosLocked, modes);
  terminal.set(TtyInfoEntry::kWinsize, size);
}

// CRIU brings an orphan's session back by way of a helper that then exits. The top process is not
// yet a subreaper at that moment, so the orphan would leave the job. It joins the top's session
// instead, and keeps its process group unless a part of that stays behind.
void keep_orphans(CriuFiles& files) {
  using enum PstreeEntry;
  const Numbers<PstreeEntry> root(message_in(first_entry_of(files.at("pstree.img"))));
  if (root[kPid] == 1) return;
  struct Orphan {
    std::uint64_t pid = 0;
    std::uint64_t session = 0;
  };
  std::map<std::uint64_t, Orphan> orphan_above;
  std::set<std::uint64_t> staying_groups;
  const auto moves = [&](const Numbers<PstreeEntry>& process) {
    const auto orphan = orphan_above.find(process[kPid]);
    return orphan != orphan_above.end() && orphan->second.session == process[kSid];
  };
  // Parents come before their children.
  for (const Message& message : messages_of(files, "pstree.img")) {
    const Numbers<PstreeEntry> process(message);
    if (process[kPpid] == root[kPid] && process[kSid] != root[kSid] &&
        process[kSid] != process[kPid]) {
      orphan_above[process[kPid]] = {process[kPid], process[kSid]};
    } else if (orphan_above.contains(process[kPpid])) {
      orphan_above[process[kPid]] = orphan_above.at(process[kPpid]);
    }
    if (!moves(process)) staying_groups.insert(process[kPgid]);
  }
  change_messages(files, "pstree.img", [&](Message message) -> Replacement {
    const Numbers<PstreeEntry> process(message);
    if (!moves(process)) return std::nullopt;
    Edit<PstreeEntry> edit(message);
    if (staying_groups.contains(process[kPgid]))
      edit.set(kPgid, orphan_above.at(process[kPid]).pid);
    return edit.set(kSid, root[kSid]).text();
  });
}

}  // namespace

void detach_session(CriuFiles& files) {
  const Numbers<PstreeEntry> root(message_in(first_entry_of(files.at("pstree.img"))));
  change_messages(files, "pstree.img", [&](Message message) {
    const Numbers<PstreeEntry> process(message);
    Edit<PstreeEntry> edit(message);
    for (const PstreeEntry field : {PstreeEntry::kPgid, PstreeEntry::kSid}) {
      if (process[field] == root[field]) edit.set(field, root[PstreeEntry::kPid]);
    }
    return edit.text();
  });
  keep_orphans(files);
  change_messages(files, "tty-info.img", [](Message terminal) -> Replacement {
    using enum TtyInfoEntry;
    constexpr std::uint64_t kExtTty = 5;  // of TtyType
    if (Numbers<TtyInfoEntry>(terminal)[kType] != kExtTty) return std::nullopt;
    Edit<TtyInfoEntry> edit(terminal);
    if (child(terminal, kTermios).empty()) give_settings(edit);
    return edit.set(kSid, 0).set(kPgrp, 0).text();
  });
}

}  // namespace ckpt
