#include "core/criu/session.h"

#include <protozero/pbf_writer.hpp>

#include "core/criu/image.h"

// The field numbers are those of CRIU's images/pstree.proto and tty.proto.
namespace ckpt {

namespace {

using namespace criu_image;

// `change` writes the fields that are to differ. Of a repeated field the last one counts.
template <typename Change>
void change_entries(std::vector<std::byte>& image, Change change) {
  const std::vector<Bytes> entries = entries_of(image);
  std::vector<std::byte> changed(image.begin(), image.begin() + kMagicBytes);
  for (const Bytes entry : entries) {
    std::string fields;
    protozero::pbf_writer writer(fields);
    change(numbers_in<4>(message_in(entry)), writer);
    append_entry(changed, entry.subspan(4), text_bytes(fields));
  }
  image = std::move(changed);
}

}  // namespace

void detach_session(CriuFiles& files) {
  constexpr std::uint32_t kPid = 1;
  constexpr std::uint32_t kGroup = 3;
  constexpr std::uint32_t kSession = 4;
  std::vector<std::byte>& tree = files.at("pstree.img");
  const auto root = numbers_in<4>(message_in(first_entry_of(tree)));
  change_entries(tree, [&](const auto& process, protozero::pbf_writer& changes) {
    for (const std::uint32_t field : {kGroup, kSession}) {
      if (process[field] == root[field]) changes.add_uint64(field, root[kPid]);
    }
  });

  const auto terminals = files.find("tty-info.img");
  if (terminals == files.end() || terminals->second.size() <= kMagicBytes) return;
  change_entries(terminals->second, [](const auto& terminal, protozero::pbf_writer& changes) {
    constexpr std::uint64_t kExternalType = 5;
    if (terminal[2] != kExternalType) return;
    changes.add_uint32(6, 0);  // its session
    changes.add_uint32(7, 0);  // and its foreground group
  });
}

}  // namespace ckpt
