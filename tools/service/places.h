#pragma once

#include "core/encryption/encryption.h"
#include "core/store/places.h"
#include "io/local_storage.h"

namespace ckpt {

/// How a command reaches snapshots.
struct PlacesOptions {
  IoMode io = IoMode::kAuto;
  Credentials credentials;
  Duration peer_timeout{};
  std::optional<Key> encrypt_key;
  std::vector<ErrorId> allowed;  ///< The differences that the user accepts.
  /// For a server, which keeps snapshots as they come, encrypted or not. Its key is only for the
  /// restores that it starts.
  bool leaves_envelopes_shut = false;
  /// A paused job cannot wait for as long as a pipe's reader likes.
  bool has_job_waiting = false;
  std::optional<Path> spool;                 ///< Where a snapshot from a pipe lands.
  std::optional<std::uint64_t> host_memory;  ///< Bounds the buffers of a bucket.
};

/// This host's directories, peers, buckets and the pipe. Encryption is applied here and nowhere
/// else, so no caller can get round it. `pipeline` must outlive it.
class HostPlaces final : public Places {
 public:
  HostPlaces(Pipeline& pipeline, PlacesOptions options);

  Peer reach(const PeerAddress& address) override;
  Drafts& drafts() { return options_.leaves_envelopes_shut ? disks_ : *encrypted_drafts_; }
  /// Without encryption, for a server's RequestHandler.
  LocalStorage& disks() { return disks_; }

 private:
  std::shared_ptr<Repository> repository_at(const Location& folder) override;
  std::shared_ptr<Repository> with_encryption(std::shared_ptr<Repository> stored) const;
  std::shared_ptr<Repository> bucket_at(const Location& folder) const;
  std::shared_ptr<Repository> pipe();

  Pipeline& pipeline_;
  const PlacesOptions options_;
  LocalStorage disks_;
  const Encryption encryption_;
  const std::unique_ptr<Drafts> encrypted_drafts_;
};

}  // namespace ckpt
