#include "transport/tcp/tls.h"

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>

#include <array>

#include "core/base/log.h"
#include "transport/tcp/protocol.h"

namespace ckpt {

namespace {

// A system call for each 16 KiB record, as Asio's TLS stream makes, costs as much as encrypting it.
constexpr long kBatchBytes = 128 * kKiB;

// Tells a server which of its keys the client has. That proves nothing; the handshake does. It
// repeats the protocol's version, since the greeting is not authenticated.
std::string identity_of(const Key& key) {
  const std::string text = fmt::format("ckpt key name {:02x}", fmt::join(key, ""));
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return fmt::format("ckpt {} {:02x}", kProtocolVersion, fmt::join(std::span(digest).first(8), ""));
}

int key_slot() {
  static const int kSlot = SSL_CTX_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return kSlot;
}

TlsContext::Keys& keys_of(const SSL* ssl) {
  return *static_cast<TlsContext::Keys*>(SSL_CTX_get_ex_data(SSL_get_SSL_CTX(ssl), key_slot()));
}

unsigned copy_key(const Key& key, unsigned char* into, unsigned room) {
  if (room < key.size()) return 0;
  std::copy(key.begin(), key.end(), into);
  return key.size();
}

unsigned offer_key(SSL* ssl, const char* /*hint*/, char* identity, unsigned identity_room,
                   unsigned char* key, unsigned key_room) {
  const Key& ours = keys_of(ssl).first;
  identity[identity_of(ours).copy(identity, identity_room - 1)] = '\0';
  return copy_key(ours, key, key_room);
}

unsigned find_key(SSL* ssl, const char* identity, unsigned char* key, unsigned key_room) {
  auto& [first, for_reading] = keys_of(ssl);
  if (identity == nullptr) return 0;
  if (identity == identity_of(first)) return copy_key(first, key, key_room);
  if (!for_reading || identity != identity_of(*for_reading)) return 0;
  // A client that has named the read key may only read, whatever else it names afterwards.
  SSL_set_app_data(ssl, &*for_reading);
  return copy_key(*for_reading, key, key_room);
}

template <typename Object>
Object* made(Object* object) {
  if (object == nullptr) throw std::bad_alloc();
  return object;
}

class TlsStream final : public ByteStream {
 public:
  TlsStream(SSL_CTX* context, ByteStream& wire, std::uint64_t records_per_key)
      : wire_(wire), records_per_key_(records_per_key), ssl_(made(SSL_new(context)), SSL_free) {
    BIO* batches = made(BIO_new(BIO_f_buffer()));
    SSL_set_bio(ssl_.get(), batches, batches);
    BIO* bottom = made(BIO_new(wire_method()));
    BIO_set_data(bottom, this);
    BIO_push(batches, bottom);
    BIO_set_buffer_size(batches, kBatchBytes);
  }

  bool shake_hands(TlsContext::Role role) {
    // No certificate is trusted and none is offered, so only the key can complete a handshake.
    if (role == TlsContext::Role::kClient) SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    const auto shake = role == TlsContext::Role::kClient ? SSL_connect : SSL_accept;
    if (shake(ssl_.get()) != 1) {
      log::detail("TLS: " + take_failure());
      return false;
    }
    // OpenSSL counts a handshake on a shared key as a resumed session.
    return SSL_session_reused(ssl_.get()) == 1;
  }

  bool has_read_key() const override { return SSL_get_app_data(ssl_.get()) != nullptr; }

  bool has_read_ahead() const override {
    return SSL_has_pending(ssl_.get()) == 1 || BIO_ctrl_pending(SSL_get_rbio(ssl_.get())) > 0;
  }

  std::size_t read_some(MutableBytes into) override {
    std::size_t size = 0;
    if (SSL_read_ex(ssl_.get(), into.data(), into.size(), &size) != 1)
      throw LinkError(take_failure());
    return size;
  }

  void write(std::span<const Bytes> parts) override {
    std::size_t size = 0;
    for (const Bytes part : parts) {
      count_records(round_up(part.size(), SSL3_RT_MAX_PLAIN_LENGTH) / SSL3_RT_MAX_PLAIN_LENGTH);
      if (!part.empty() && SSL_write_ex(ssl_.get(), part.data(), part.size(), &size) != 1)
        throw LinkError(take_failure());
    }
    if (BIO_flush(SSL_get_wbio(ssl_.get())) != 1) throw LinkError(take_failure());
  }

 private:
  // Each end renews the key that it sends with, and the other follows by itself.
  void count_records(std::uint64_t count) {
    if ((records_ += count) <= records_per_key_ || count == 0) return;
    if (SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1)
      throw LinkError(take_failure());
    records_ = count;
  }

  // An exception must not pass through OpenSSL, so it waits here.
  template <typename Transfer>
  static int on_wire(BIO* bio, Transfer transfer) noexcept {
    TlsStream& stream = *static_cast<TlsStream*>(BIO_get_data(bio));
    try {
      if (!stream.wire_failure_) return static_cast<int>(transfer(stream.wire_));
    } catch (...) {
      stream.wire_failure_ = std::current_exception();
    }
    return -1;
  }

  static const BIO_METHOD* wire_method() {
    static const BIO_METHOD* const kMethod = [] {
      BIO_METHOD* method = made(BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "wire"));
      BIO_meth_set_read(method, [](BIO* bio, char* into, int size) {
        return on_wire(bio, [&](ByteStream& wire) {
          return wire.read_some(std::as_writable_bytes(std::span(into, size)));
        });
      });
      BIO_meth_set_write(method, [](BIO* bio, const char* from, int size) {
        return on_wire(bio, [&](ByteStream& wire) {
          wire.write(std::array{std::as_bytes(std::span(from, size))});
          return size;
        });
      });
      BIO_meth_set_ctrl(method, [](BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
        return command == BIO_CTRL_FLUSH ? 1L : 0L;
      });
      return method;
    }();
    return kMethod;
  }

  // Throws the wire's own failure, if that was the cause.
  std::string take_failure() const {
    const char* reason = ERR_reason_error_string(ERR_peek_last_error());
    ERR_clear_error();
    if (wire_failure_) std::rethrow_exception(wire_failure_);
    return reason != nullptr ? reason : "the other end has closed the connection";
  }

  ByteStream& wire_;
  const std::uint64_t records_per_key_;
  std::uint64_t records_ = 0;
  std::exception_ptr wire_failure_;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_;
};

}  // namespace

TlsContext::TlsContext(const Key& key, std::uint64_t records_per_key, std::optional<Key> read_key)
    : keys_{key, read_key},
      records_per_key_(records_per_key),
      context_(made(SSL_CTX_new(TLS_method())), SSL_CTX_free) {
  SSL_CTX* context = context_.get();
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ex_data(context, key_slot(), &keys_);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_psk_client_callback(context, offer_key);
  SSL_CTX_set_psk_server_callback(context, find_key);
  SSL_CTX_set_num_tickets(context, 0);
}

std::unique_ptr<ByteStream> TlsContext::secure(ByteStream& wire, Role role) const {
  auto stream = std::make_unique<TlsStream>(context_.get(), wire, records_per_key_);
  if (!stream->shake_hands(role)) return nullptr;
  return stream;
}

}  // namespace ckpt
