#pragma once

#include "core/encryption/encryption.h"
#include "core/store/places.h"
#include "io/snapshot_cache.h"
#include "tools/service/request.h"

namespace ckpt::service {

/// This host's directories, peers, buckets and the pipe. Encryption is applied here and nowhere
/// else, so no caller can get round it. `pipeline` and `request` must outlive it.
class HostPlaces final : public Places {
 public:
  HostPlaces(Pipeline& pipeline, const Request& request);

  Peer reach(const PeerAddress& address) override;
  Drafts& drafts() { return leaves_envelopes_shut() ? disks_ : *encrypted_drafts_; }
  /// Without encryption, for a server's RequestHandler.
  LocalStorage& disks() { return disks_; }
  /// Null unless the verb has one.
  SnapshotCache* cache() { return cache_ ? &*cache_ : nullptr; }

 private:
  std::shared_ptr<Repository> with_cache(std::shared_ptr<Repository> remote);
  std::shared_ptr<Repository> repository_at(const Location& folder) override;
  std::shared_ptr<Repository> with_encryption(std::shared_ptr<Repository> stored) const;
  std::shared_ptr<Repository> bucket_at(const Location& folder) const;
  std::shared_ptr<Repository> pipe();
  // A server keeps snapshots as they come, encrypted or not. Its key is only for its restores.
  bool leaves_envelopes_shut() const { return request_.is<Serve>(); }

  Pipeline& pipeline_;
  const Request& request_;
  const Settings& settings_;
  LocalStorage disks_;
  std::optional<SnapshotCache> cache_;
  const Encryption encryption_;
  const std::unique_ptr<Drafts> encrypted_drafts_;
};

}  // namespace ckpt::service
