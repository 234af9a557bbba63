#include "core/encryption/cipher.h"

#include <fmt/format.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <openssl/rand.h>

#include <memory>

#include "core/base/error.h"

namespace ckpt {
namespace {

constexpr std::size_t kDerivedKeysMax = 4096;
static_assert(sizeof(RecordHeader) + sizeof(Seal) == kEncryptionBytes);

void must(int result) {
  if (result > 0) return;
  throw Error(Outcome::kUndone, "OpenSSL cannot provide AES-256-GCM, HKDF or random bytes",
              "Check the host's OpenSSL configuration.", ErrorId::kSystemError);
}

Key derive(const Key& key, std::string_view purpose, Bytes salt = {}) {
  std::string info = fmt::format("ckpt {}{}", purpose, text_of(salt));
  static EVP_KDF* const kHkdf = EVP_KDF_fetch(nullptr, "HKDF", nullptr);
  const std::unique_ptr<EVP_KDF_CTX, void (*)(EVP_KDF_CTX*)> context(EVP_KDF_CTX_new(kHkdf),
                                                                     EVP_KDF_CTX_free);
  Key secret = key;
  std::string digest = "SHA256";
  const std::array parameters = {
      OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, digest.data(), 0),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, secret.data(), secret.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, info.data(), info.size()),
      OSSL_PARAM_construct_end()};
  Key derived{};
  must(EVP_KDF_derive(context.get(), derived.data(), derived.size(), parameters.data()));
  return derived;
}

// One message under AES-256-GCM.
class Gcm {
 public:
  enum class Way { kOpen, kSeal };

  Gcm(Way way, const Key& key, const Seal& seal, Bytes context) {
    static const EVP_CIPHER* const kCipher = EVP_CIPHER_fetch(nullptr, "AES-256-GCM", nullptr);
    std::array<unsigned char, 12> nonce{};
    std::memcpy(nonce.data(), &seal.number, sizeof seal.number);
    must(EVP_CipherInit_ex2(state_.get(), kCipher, key.data(), nonce.data(), static_cast<int>(way),
                            nullptr));
    pass(context, nullptr);
  }

  void pass(Bytes from, std::byte* to) {
    int count = 0;
    if (from.empty()) return;
    must(EVP_CipherUpdate(state_.get(), reinterpret_cast<unsigned char*>(to), &count,
                          reinterpret_cast<const unsigned char*>(from.data()),
                          static_cast<int>(from.size())));
  }

  void sign(Seal& seal) {
    must(finish());
    must(EVP_CIPHER_CTX_ctrl(state_.get(), EVP_CTRL_AEAD_GET_TAG, sizeof seal.tag, &seal.tag));
  }

  bool agrees_with(Seal seal) {
    must(EVP_CIPHER_CTX_ctrl(state_.get(), EVP_CTRL_AEAD_SET_TAG, sizeof seal.tag, &seal.tag));
    return finish() > 0;
  }

 private:
  int finish() {
    int count = 0;
    unsigned char nothing = 0;
    return EVP_CipherFinal_ex(state_.get(), &nothing, &count);
  }

  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> state_{EVP_CIPHER_CTX_new(),
                                                                          EVP_CIPHER_CTX_free};
};

// A store without the key may give a record another place, so that is not covered.
std::string context_of(const RecordHeader& outer) {
  return fmt::format("record {} {}", to_hex(outer.hash), outer.length);
}

}  // namespace

Keyring::Keyring(const Key& key)
    : key_(key),
      naming_key_(derive(key, "names")),
      id_(load<std::uint64_t>(bytes_of(derive(key, "id")))) {}

Hash Keyring::name_of(Hash hash) const {
  return load<Hash>(bytes_of(derive(naming_key_, "name", bytes_of(hash))));
}

Key Keyring::key_for(const Seal& seal) const {
  const std::lock_guard lock(mutex_);
  if (const auto known = derived_.find(seal.salt); known != derived_.end()) return known->second;
  if (derived_.size() == kDerivedKeysMax) derived_.clear();
  return derived_[seal.salt] = derive(key_, "data", bytes_of(seal.salt));
}

bool Keyring::open_record(MutableBytes record) const {
  const std::optional<RecordHeader> outer = parse_record_header(record);
  if (!outer || outer->encoding != Encoding::kEncrypted || outer->record_bytes() != record.size() ||
      !is_zero(record.subspan(sizeof *outer + outer->payload_bytes)))
    return false;
  const MutableBytes message = record.subspan(sizeof *outer, outer->payload_bytes);
  const Seal seal = seal_of(message).value_or(Seal());
  const MutableBytes text = message.first(message.size() - sizeof seal);
  Gcm gcm(Gcm::Way::kOpen, key_for(seal), seal, text_bytes(context_of(*outer)));
  gcm.pass(text, text.data());
  if (!gcm.agrees_with(seal) || seal.key_id != id_) return false;
  store(record, load<RecordHeader>(text.last(sizeof *outer)));
  std::ranges::fill(message.last(kEncryptionBytes), std::byte{0});
  return true;
}

std::optional<std::string> Keyring::open_text(std::string message, std::string_view context) const {
  const std::optional<Seal> seal = seal_of(text_bytes(message));
  if (!seal) return std::nullopt;
  message.resize(message.size() - sizeof *seal);
  Gcm gcm(Gcm::Way::kOpen, key_for(*seal), *seal, text_bytes(context));
  gcm.pass(text_bytes(message), reinterpret_cast<std::byte*>(message.data()));
  return gcm.agrees_with(*seal) ? std::optional(std::move(message)) : std::nullopt;
}

bool Keyring::vouches_for(MutableBytes record, Hash hash, std::uint32_t length) const {
  return holds_content(record, hash, length) && open_record(record);
}

std::string Keyring::voucher_for(Bytes facts) const {
  return fmt::format("{:02x}",
                     fmt::join(derive(key_, "voucher", text_bytes(sha256_of(facts))), ""));
}

Sealer::Sealer(const Keyring& keyring) : keyring_(keyring), first_{keyring.id()} {
  must(RAND_bytes(reinterpret_cast<unsigned char*>(first_.salt.data()), sizeof first_.salt));
  key_ = keyring.key_for(first_);
}

Seal Sealer::next_seal() {
  Seal seal = first_;
  seal.number = count_++;
  return seal;
}

// The header goes after the payload, which can then be decrypted where it lies.
Bytes Sealer::seal_record(Bytes record, MutableBytes into) {
  const auto inner = load<RecordHeader>(record);
  RecordHeader outer = as_unplaced({.encoding = Encoding::kEncrypted, .length = 1});
  if (inner.payload_bytes > 0) {
    outer.length = inner.length;
    outer.hash = keyring_.name_of(inner.hash);
  }
  outer.payload_bytes = inner.payload_bytes + kEncryptionBytes;
  const MutableBytes message = into.subspan(sizeof outer, outer.payload_bytes);
  Seal seal = next_seal();
  Gcm gcm(Gcm::Way::kSeal, key_, seal, text_bytes(context_of(outer)));
  gcm.pass(record.subspan(sizeof inner, inner.payload_bytes), message.data());
  gcm.pass(bytes_of(inner), message.data() + inner.payload_bytes);
  gcm.sign(seal);
  store(message.last(sizeof seal), seal);
  return ckpt::seal_record(outer, into);
}

std::string Sealer::seal_text(std::string text, std::string_view context) {
  Seal seal = next_seal();
  Gcm gcm(Gcm::Way::kSeal, key_, seal, text_bytes(context));
  gcm.pass(text_bytes(text), reinterpret_cast<std::byte*>(text.data()));
  gcm.sign(seal);
  return text.append(text_of(bytes_of(seal)));
}

std::optional<Seal> seal_of(Bytes message) {
  if (message.size() < sizeof(Seal)) return std::nullopt;
  return load<Seal>(message.last(sizeof(Seal)));
}

std::string sha256_of(Bytes bytes) {
  std::array<unsigned char, 32> digest{};
  must(EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr));
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace ckpt
