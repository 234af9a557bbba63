#include "core/criu/session.h"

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
