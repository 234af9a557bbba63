#pragma once

#include "core/encryption/cipher.h"
#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Puts snapshots into envelopes, and takes them out. An envelope is an ordinary snapshot of
/// encrypted records, so whatever stores it needs no key. Without a key, this passes plain
/// snapshots through and refuses the others. It must outlive all that it returns.
class Encryption {
 public:
  /// With a key, a plain snapshot is refused unless `accepts_plain`.
  Encryption(Pipeline& pipeline, const std::optional<Key>& key, bool accepts_plain = false);

  bool has_key() const { return keyring_.has_value(); }

  std::unique_ptr<SnapshotSink> encrypting(std::unique_ptr<SnapshotSink> sink) const;
  std::unique_ptr<SnapshotWriter> encrypting(std::unique_ptr<SnapshotWriter> writer) const;

  /// The snapshot that `stored`, which is at `name`, stands for.
  Snapshot open(Snapshot stored, const std::string& name) const;
  /// What it really holds; or nothing, if it is encrypted with another key.
  std::optional<Summary> open(const Summary& stored) const;

  /// For the records of a command that was cut short, which only we could have written. Rescued
  /// ones, and those in a spool in memory, are plain.
  std::unique_ptr<RecordSource> decrypting_any(std::unique_ptr<RecordSource> source) const;
  /// Refuses a record of another key. False if it is damaged.
  [[nodiscard]] bool open_record(MutableBytes record, const std::string& name) const;

 private:
  const Keyring& keyring_for(Bytes message, const std::string& name) const;

  Pipeline& pipeline_;
  std::optional<Keyring> keyring_;
  const bool accepts_plain_;
};

}  // namespace ckpt
