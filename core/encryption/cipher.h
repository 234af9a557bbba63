#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "core/encryption/key.h"
#include "core/format/record.h"
#include "core/pipeline/records.h"

// The cryptography of encrypted snapshots. docs/encryption.md has the threat model. Stored
// snapshots depend on all that follows.
//
// Each derivation is HKDF-SHA256 with no salt. Its info is "ckpt ", a word, and perhaps some bytes.
//
//   Derived                    From            Word     Bytes
//   The key's ID, 8 bytes      The key         id
//   A key for AES-256-GCM      The key         data     A salt, new for each writing of a snapshot
//   The naming key             The key         names
//   A chunk's name, 16 bytes   The naming key  name     The chunk's hash
//   A voucher, in a bucket     The key         voucher  In hex, the SHA-256 of the facts
//
// The facts are a line for each pack with its size, its ETag's length and its ETag, then an empty
// line, and then the envelope's index.
//
// A message is a ciphertext and then a Seal. The nonce is the seal's number and 4 zeros. Numbers
// count up under each salt, so no nonce is used twice.
//
// An envelope is an ordinary snapshot, with these parts:
//
//   A record      A message of the plain record's payload and then its header. The outer header has
//                 the chunk's length, and its name in place of the hash. The associated data is
//                 "record NAME LENGTH", with the name in hex. A record without a payload has the
//                 name 0 and the length 1.
//   The manifest  One stand-in process, and nothing of the host.
//   Stream 0      Each record once.
//   Stream 1      The real manifest and then the real index, which finds records by their names.
//   `sealed`      In hex, a message of JSON with the real `summary`, `manifest_bytes`, the
//                 `address` that it was written to, and stream 1's `description_bytes` and
//                 `description_sha256`. The associated data is "root ID KIND CREATED".
namespace ckpt {

/// Ends every encrypted message, in the clear.
struct Seal {
  std::uint64_t key_id = 0;
  std::array<std::uint64_t, 2> salt{};
  std::uint64_t number = 0;
  std::array<std::byte, 16> tag{};
};
static_assert(sizeof(Seal) == 48);

/// All that follows from the user's key. Any thread may use it.
class Keyring final : public Notary {
 public:
  explicit Keyring(const Key& key);

  /// Tells a wrong key from damage. It proves nothing.
  std::uint64_t id() const { return id_; }
  /// What stands for a chunk's hash in the clear, so that a store can find chunks that it has.
  Hash name_of(Hash hash) const;

  /// Turns an encrypted record back into the one that was written, in place, with zeros after it.
  /// False unless it is authentic; its bytes are then garbage.
  [[nodiscard]] bool open_record(MutableBytes record) const;
  /// Nothing unless `message` is authentic, and was made for `context`.
  std::optional<std::string> open_text(std::string message, std::string_view context) const;

  bool vouches_for(MutableBytes record, Hash hash, std::uint32_t length) const override;
  std::string voucher_for(Bytes facts) const override;

 private:
  friend class Sealer;
  Key key_for(const Seal& seal) const;

  const Key key_;
  const Key naming_key_;
  const std::uint64_t id_;
  mutable std::mutex mutex_;
  mutable std::map<std::array<std::uint64_t, 2>, Key> derived_;
};

/// Encrypts under a new random salt, and so with a key of its own, and numbers its messages. Any
/// thread may use it, but only in the process that made it.
class Sealer {
 public:
  /// Keeps the reference.
  explicit Sealer(const Keyring& keyring);

  /// Returns the encrypted record, at the start of `into`, which has room for kRecordBytesMax.
  Bytes seal_record(Bytes record, MutableBytes into);
  std::string seal_text(std::string text, std::string_view context);

 private:
  Seal next_seal();

  const Keyring& keyring_;
  Seal first_;
  Key key_{};
  std::atomic<std::uint64_t> count_ = 0;
};

/// The seal that ends `message`, if it is long enough to have one.
std::optional<Seal> seal_of(Bytes message);

/// In lower-case hex.
std::string sha256_of(Bytes bytes);

}  // namespace ckpt
