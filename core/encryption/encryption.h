#pragma once

#include "core/encryption/cipher.h"
#include "core/pipeline/pipeline.h"
#include "core/store/drafts.h"

namespace ckpt {

/// Puts snapshots into envelopes, and takes them out. An envelope is an ordinary snapshot of
/// encrypted records, so whatever stores it needs no key. Without a key, this passes plain
/// snapshots through and refuses the others. It must outlive all that it returns.
class Encryption {
 public:
  /// What the user takes although a key was given.
  struct Allowances {
    bool plain;
    bool renamed;
  };

  Encryption(Pipeline& pipeline, const std::optional<Key>& key, Allowances allowances = {});

  /// All that is written to the result, or read from it, passes this.
  std::shared_ptr<Repository> around(std::shared_ptr<Repository> repository) const;
  /// The same for the loose records of an interrupted command. `drafts` must outlive the result.
  std::unique_ptr<Drafts> around(Drafts& drafts) const;
  /// The same for reading the records of a snapshot that is not yet committed.
  std::unique_ptr<RecordSource> around(std::unique_ptr<RecordSource> records) const;

 private:
  class EncryptedRepository;
  class EncryptedDrafts;

  /// The snapshot that `stored`, from `address`, stands for.
  Snapshot open(Snapshot stored, const std::string& address, Trust trust) const;
  /// Refuses a message that was sealed with another key than ours.
  const Keyring& keyring_for(Bytes message, const std::string& name) const;

  Pipeline& pipeline_;
  std::optional<Keyring> keyring_;
  const Allowances allowances_;
};

}  // namespace ckpt
