#include "tools/service/places.h"

#include <unistd.h>

#include <algorithm>

#include "core/job/capture/spool.h"
#include "core/os/host.h"
#include "io/directory_repository.h"
#include "io/pipe.h"
#include "transport/s3/bucket_repository.h"
#include "transport/tcp/remote_peer.h"

namespace ckpt::service {

HostPlaces::HostPlaces(Pipeline& pipeline, const Request& request)
    : Places(request.settings.credentials),
      pipeline_(pipeline),
      request_(request),
      settings_(request.settings),
      disks_(settings_.io, pipeline.monitor(), pipeline.records().memory()),
      encryption_(pipeline, settings_.encrypt_key,
                  {.plain = std::ranges::count(settings_.allowed, ErrorId::kNotEncrypted) > 0,
                   .renamed = std::ranges::count(settings_.allowed, ErrorId::kRenamed) > 0}),
      encrypted_drafts_(encryption_.around(disks_)) {
  if (request.is<RestoreJob>() && settings_.cache)
    cache_.emplace(disks_, pipeline, *settings_.cache, settings_.cache_bytes);
}

std::shared_ptr<Repository> HostPlaces::with_cache(std::shared_ptr<Repository> remote) {
  return cache_ ? cached(std::move(remote), *cache_) : remote;
}

std::shared_ptr<Repository> HostPlaces::with_encryption(std::shared_ptr<Repository> stored) const {
  return leaves_envelopes_shut() ? stored : encryption_.around(std::move(stored));
}

std::shared_ptr<Repository> HostPlaces::repository_at(const Location& folder) {
  using enum Location::Kind;
  if (folder.kind == kPeer) return reach(folder.peer).snapshots;
  return with_encryption(folder.kind == kBucket ? with_cache(bucket_at(folder))
                         : folder.kind == kPipe ? pipe()
                                                : directory_repository(disks_, folder.directory));
}

Peer HostPlaces::reach(const PeerAddress& address) {
  // The key file that a journal names may have moved since.
  PeerAddress current = address;
  if (credentials_.key_file && !address.key_file.empty()) current.key_file = *credentials_.key_file;
  const Peer peer = make_remote_peer(current, pipeline_, settings_.peer_timeout);
  return {with_encryption(with_cache(peer.snapshots)), peer.migrations};
}

std::shared_ptr<Repository> HostPlaces::bucket_at(const Location& folder) const {
  const s3::Settings settings;
  s3::refuse_blank_guards(settings);
  s3::Bucket::Options bucket{folder.bucket, settings_.peer_timeout};
  bucket.memory = std::min(s3::Bucket::memory_for(pipeline_.threads()),
                           settings_.host_memory.value_or(spare_memory(::getpid()) / 4));
  return s3::bucket_repository(pipeline_, settings, bucket, folder.name);
}

std::shared_ptr<Repository> HostPlaces::pipe() {
  std::optional<Duration> patience;
  // A paused job cannot wait for as long as the pipe's reader likes.
  if (request_.pid())
    patience = std::max<Duration>(settings_.peer_timeout, std::chrono::seconds(1));
  return pipe_repository(directory_repository(disks_, settings_.spool.value_or(kUsualDiskSpool)),
                         pipeline_, patience);
}

}  // namespace ckpt::service
