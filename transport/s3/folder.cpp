#include "transport/s3/folder.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/store/claim.h"
#include "core/store/peer.h"

namespace ckpt::s3 {
namespace {

// Of another host's save, only its silence tells that it is dead.
constexpr std::int64_t kSilentSecondsMax = 3600;

std::set<std::string> writings_in(const Folder::Contents& contents) {
  std::set<std::string> ids;
  for (const auto& [name, object] : contents.objects) ids.insert(writing_of(name));
  ids.erase("");
  return ids;
}

}  // namespace

void require_conditional_writes(const Folder& folder, const std::string& key,
                                const std::string& text, bool replaces) {
  for (const auto& [header, value] : Headers{{"if-none-match", "*"}, {"if-match", kNoSuchEtag}}) {
    if ((header == "if-match" && !replaces) ||
        !folder.bucket().put(key, text_bytes(text), {{header, value}}))
      continue;
    throw Error(Outcome::kRefused,
                fmt::format("the store of {} ignores the header {}, so two saves to one name "
                            "could destroy each other",
                            folder.address(), header),
                "Upgrade the store, or any proxy before it, to one with S3's conditional writes.",
                ErrorId::kStoreFailed);
  }
}

std::string writing_of(const std::string& name) {
  const std::string id = name.substr(0, name.find_first_of("-."));
  const bool is_ours =
      is_id(id) && (name.ends_with(".pack") || name == id + ".index" || name == claim_name(id));
  return is_ours ? id : "";
}

std::optional<std::string> Folder::Contents::foreign_entry() const {
  if (!folders.empty()) return folders[0] + "/";
  for (const auto& [name, object] : objects) {
    if (name != kManifest && writing_of(name).empty()) return name;
  }
  return std::nullopt;
}

bool Folder::Contents::may_have_leftovers() const {
  const std::set<std::string> ids = writings_in(*this);
  return ids.size() != 1 || !has_manifest() || objects.contains(claim_name(*ids.begin()));
}

std::vector<std::string> Folder::Contents::keys_of(const std::string& id) const {
  std::vector<std::string> keys;
  for (const auto& [name, object] : objects) {
    if (!id.empty() && writing_of(name) == id) keys.push_back(object.key);
  }
  return keys;
}

std::optional<std::string> Folder::Contents::lack_for(const Manifest& manifest) const {
  std::vector<PackInfo> files = manifest.packs;
  files.push_back({manifest.index.name, manifest.index.bytes});
  for (const PackInfo& file : files) {
    const auto found = objects.find(file.name);
    if (found == objects.end()) return file.name + " is missing";
    if (found->second.bytes != file.bytes) {
      return fmt::format("{} has {} bytes and should have {}", file.name, found->second.bytes,
                         file.bytes);
    }
  }
  return std::nullopt;
}

Folder::Contents Folder::contents(const std::string& prefix) const {
  const std::size_t skip = key_of("").size();
  Page page = bucket_.list(key_of(prefix));
  Contents contents;
  // Consoles mark a folder with an empty object of its name.
  for (Object& object : page.objects) {
    if (std::string name = object.key.substr(skip); !name.empty())
      contents.objects.emplace(std::move(name), std::move(object));
  }
  for (const std::string& folder : page.folders) {
    const std::string name = folder.substr(skip, folder.size() - skip - 1);
    if (!name.empty() && name != "." && name != "..") contents.folders.push_back(name);
  }
  return contents;
}

std::optional<Folder::Committed> Folder::committed() const {
  std::optional<Bucket::Text> object = bucket_.get(key_of(kManifest));
  if (!object) return std::nullopt;
  return Committed{parse_manifest(object->bytes, bucket_.address_of(key_of(kManifest))),
                   std::move(*object)};
}

Error Folder::no_snapshot() const {
  return {Outcome::kRefused, "there is no snapshot at " + address(),
          "See what there is with `ckpt list`.", ErrorId::kNoSnapshot};
}

Error Folder::loss(const Manifest& manifest, const std::string& problem) const {
  const std::optional<Committed> now = committed();
  if (now && now->manifest.index == manifest.index) return damage(address(), problem);
  return {Outcome::kUndone,
          fmt::format("{} was {} while it was being read", address(), now ? "replaced" : "removed"),
          "Run the command again.", now ? ErrorId::kReplaced : ErrorId::kNoSnapshot};
}

bool Folder::is_dead(const Contents& contents, const std::string& id) const {
  const bool is_silent = std::ranges::all_of(contents.objects, [&](const auto& entry) {
    return writing_of(entry.first) != id ||
           bucket_.time() - entry.second.modified > kSilentSecondsMax;
  });
  if (is_silent || !contents.objects.contains(claim_name(id))) return is_silent;
  const std::optional<Bucket::Text> text = bucket_.get(key_of(claim_name(id)), 64 * kKiB);
  const std::optional<Claim> claim = text ? Claim::parse(text->bytes) : std::nullopt;
  return claim && claim->has_lapsed();
}

// A writer that only seems dead puts its manifest and then looks for its claim. This removes the
// claim and then looks for the manifest, so one of the two always notices the other.
void Folder::sweep(const Contents& found) const {
  const std::set<std::string> ids = writings_in(found);
  for (const std::string& id : ids) {
    if (!is_dead(found, id)) continue;
    if (found.objects.contains(claim_name(id))) bucket_.erase(key_of(claim_name(id)));
    const std::optional<Committed> now = committed();
    if (!now || writing_of(now->manifest.index.name) != id) bucket_.erase_all(found.keys_of(id));
  }
}

}  // namespace ckpt::s3
