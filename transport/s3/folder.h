#pragma once

#include "transport/s3/bucket.h"

namespace ckpt::s3 {

/// The objects under one snapshot's name. They are named as the files of a directory are.
class Folder {
 public:
  static constexpr const char* kManifest = "manifest.json";

  /// Keeps the reference. `key` has no slash at its end, and is empty for the bucket's top.
  Folder(Bucket& bucket, std::string key) : bucket_(bucket), key_(std::move(key)) {}

  Bucket& bucket() const { return bucket_; }
  const std::string& key() const { return key_; }
  std::string address() const { return bucket_.address_of(key_); }
  std::string key_of(const std::string& name) const {
    return key_.empty() ? name : key_ + "/" + name;
  }

  struct Contents {
    std::map<std::string, Object> objects;  ///< By name.
    std::vector<std::string> folders;       ///< Their names.

    bool has_manifest() const { return objects.contains(kManifest); }
    /// Something that no save has put there.
    std::optional<std::string> foreign_entry() const;
    bool may_have_leftovers() const;
    /// The keys of what one writing has put there.
    std::vector<std::string> keys_of(const std::string& id) const;
    /// Why the objects are not all that `manifest` names, with their sizes.
    std::optional<std::string> lack_for(const Manifest& manifest) const;
  };
  /// Only of the names that start with `prefix`.
  Contents contents(const std::string& prefix = "") const;

  struct Committed {
    Manifest manifest;
    Bucket::Text object;
  };
  /// Nothing if there is no manifest. Throws if it is damaged.
  std::optional<Committed> committed() const;
  /// Why an object of `manifest` is not as that says: it is damage, unless the snapshot has gone.
  Error loss(const Manifest& manifest, const std::string& problem) const;
  Error no_snapshot() const;

  /// Removes, of what was `found`, the objects of writings that are dead, and were never committed
  /// or are replaced.
  void sweep(const Contents& found) const;

 private:
  bool is_dead(const Contents& contents, const std::string& id) const;

  Bucket& bucket_;
  const std::string key_;
};

/// Puts `text` again at `key`, where it is already, on conditions that do not hold, and refuses if
/// the store takes it. Only one that `replaces` objects needs If-Match.
void require_conditional_writes(const Folder& folder, const std::string& key,
                                const std::string& text, bool replaces);

/// The ID of the writing that a pack, an index or a claim is of; empty for any other name.
std::string writing_of(const std::string& name);
inline std::string claim_name(const std::string& id) { return id + ".claim"; }

}  // namespace ckpt::s3
