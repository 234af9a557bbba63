#include "core/criu/session.h"

#include "core/criu/image_edit.h"

namespace ckpt {

using namespace criu_image;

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
    return Edit<TtyInfoEntry>(terminal).set(kSid, 0).set(kPgrp, 0).text();
  });
}

}  // namespace ckpt
