#include "core/criu/session.h"

#include "core/criu/image.h"

namespace ckpt {

namespace {

using namespace criu_image;

// `change` writes the fields that are to differ. Of a repeated field the last one counts.
template <typename Field, typename Change>
void change_entries(std::vector<std::byte>& image, Change change) {
  const std::vector<Bytes> entries = entries_of(image);
  std::vector<std::byte> changed(image.begin(), image.begin() + kMagicBytes);
  for (const Bytes entry : entries) {
    std::string fields;
    protozero::pbf_builder<Field> writer(fields);
    change(Numbers<Field>(message_in(entry)), writer);
    append_entry(changed, entry.subspan(4), text_bytes(fields));
  }
  image = std::move(changed);
}

}  // namespace

void detach_session(CriuFiles& files) {
  std::vector<std::byte>& tree = files.at("pstree.img");
  const Numbers<PstreeEntry> root(message_in(first_entry_of(tree)));
  change_entries<PstreeEntry>(tree, [&](const auto& process, auto& changes) {
    for (const PstreeEntry field : {PstreeEntry::kPgid, PstreeEntry::kSid}) {
      if (process[field] == root[field]) changes.add_uint64(field, root[PstreeEntry::kPid]);
    }
  });

  const auto terminals = files.find("tty-info.img");
  if (terminals == files.end() || terminals->second.size() <= kMagicBytes) return;
  change_entries<TtyInfoEntry>(terminals->second, [](const auto& terminal, auto& changes) {
    constexpr std::uint64_t kExtTty = 5;  // of TtyType
    if (terminal[TtyInfoEntry::kType] != kExtTty) return;
    changes.add_uint32(TtyInfoEntry::kSid, 0);
    changes.add_uint32(TtyInfoEntry::kPgrp, 0);
  });
}

}  // namespace ckpt
