#pragma once

#include <memory>
#include <stdexcept>

#include "core/base/bytes.h"
#include "core/encryption/key.h"

struct ssl_ctx_st;

namespace ckpt {

/// The connection is of no more use, though a new one might be.
class LinkError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Carries bytes in order. Its calls wait, and throw a LinkError if it is broken.
class ByteStream {
 public:
  virtual ~ByteStream() = default;
  /// At least one byte, and returns how many.
  virtual std::size_t read_some(MutableBytes into) = 0;
  virtual void write(std::span<const Bytes> parts) = 0;
  /// Whether it has taken bytes from the wire that read_some() has yet to give.
  virtual bool has_read_ahead() const { return false; }
  /// Whether the other end has shown the server's second key.
  virtual bool has_read_key() const { return false; }
};

/// TLS 1.3 in which a shared key is both ends' only proof. Any thread may use it.
class TlsContext {
 public:
  enum class Role { kClient, kServer };

  /// AES-GCM is safe for 2^24.5 records under one key (RFC 8446, section 5.5).
  static constexpr std::uint64_t kRecordsPerKey = std::uint64_t{1} << 23U;

  /// A server's `read_key` lets a client in too.
  explicit TlsContext(const Key& key, std::uint64_t records_per_key = kRecordsPerKey,
                      std::optional<Key> read_key = {});
  TlsContext(TlsContext&&) = delete;  // OpenSSL has the address of the key

  /// Shakes hands over `wire`, which must outlive the result, as this must. Null if the other end
  /// has another key. Whatever `wire` throws is passed on.
  std::unique_ptr<ByteStream> secure(ByteStream& wire, Role role) const;

  struct Keys {
    Key first;
    std::optional<Key> for_reading;
  };

 private:
  Keys keys_;
  std::uint64_t records_per_key_;
  std::shared_ptr<ssl_ctx_st> context_;
};

}  // namespace ckpt
