#pragma once

#include "core/encryption/cipher.h"
#include "core/pipeline/pipeline.h"
#include "core/store/repository.h"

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

  bool has_key() const { return keyring_.has_value(); }
  /// Null without a key.
  const Keyring* keyring() const { return keyring_ ? &*keyring_ : nullptr; }

  /// Needs a key. The snapshot is bound to `address`: see binding.h.
  std::unique_ptr<SnapshotSink> encrypting(std::unique_ptr<SnapshotSink> sink,
                                           const std::string& address) const;
  std::unique_ptr<RecordSink> encrypting_records(std::unique_ptr<RecordSink> sink) const;

  /// The snapshot that `stored`, from `address`, stands for. Refuses one that is bound to another
  /// address, unless `trust` takes any name.
  Snapshot open(Snapshot stored, const std::string& address, Trust trust) const;
  /// What it really holds; or nothing, if it is encrypted with another key.
  std::optional<Summary> open(const Summary& stored) const;

  /// For the records of a command that was cut short, which only we could have written. Those in a
  /// spool in memory may be plain.
  std::unique_ptr<RecordSource> decrypting_any(std::unique_ptr<RecordSource> source) const;
  /// Refuses a record of another key. False if it is damaged.
  [[nodiscard]] bool open_record(MutableBytes record, const std::string& name) const;

 private:
  const Keyring& keyring_for(Bytes message, const std::string& name) const;

  Pipeline& pipeline_;
  std::optional<Keyring> keyring_;
  const Allowances allowances_;
};

}  // namespace ckpt
