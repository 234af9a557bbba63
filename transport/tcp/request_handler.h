#pragma once

#include <deque>
#include <map>
#include <shared_mutex>

#include "core/base/metrics.h"
#include "core/base/units.h"
#include "core/os/lock_file.h"
#include "io/local_storage.h"
#include "transport/tcp/protocol.h"

namespace ckpt {

/// Carries out requests on the snapshots in one directory, whatever connection they come by. It
/// stores and hands out records as they are, and so needs no encryption key. Any thread may use it.
class RequestHandler {
 public:
  /// What one connection keeps between its requests.
  struct Caller {
    std::string host;
    /// kRecordBytesMax and page-aligned. A request's body may be in it, and so may the response's.
    MutableBytes buffer;
    std::shared_ptr<Snapshot> snapshot;
    std::vector<std::byte> body;
    bool may_only_read = false;
  };

  struct Response {
    Reply reply;
    Bytes body;  ///< Valid until the caller's next request.
  };

  /// Clears away the uploads that an earlier server left. Without `target` it refuses migrations.
  RequestHandler(LocalStorage& storage, Path directory, MigrationTarget* target,
                 ArrivalSpools* spools = nullptr);
  /// Discards the uploads under way.
  ~RequestHandler();

  /// A failure is a response too. Logs each request other than those for a snapshot's parts.
  Response handle(Caller& caller, const Request& request, Bytes body) noexcept;
  /// Discards the uploads that nobody has touched for that long.
  void expire_uploads(Duration idle);
  const Metrics& metrics() const { return metrics_; }

 private:
  struct Upload;

  Response dispatch(Caller& caller, const Request& request, Bytes body);
  Path directory_of(const std::string& name) const;
  Path spool_or_directory_of(const std::string& name) const;
  MigrationTarget& target() const;

  Reply begin(const Request& request);
  std::vector<Path> possible_parents(const Path& directory) const;
  /// One without a writer if there is none.
  std::shared_ptr<Upload> find_upload(const std::string& id);
  Response add_to_upload(Caller& caller, const Request& request, Bytes body);
  std::string commit(const Request& request, Bytes body);
  bool fill(const Request& request, Bytes body);
  void discard(const std::string& id);

  std::string list(const std::string& prefix);
  void remove(const Request& request);

  Snapshot& open(Caller& caller, const Request& request);
  Bytes read(Caller& caller, const Request& request);

  LocalStorage& storage_;
  const Path directory_;
  const std::shared_ptr<Repository> snapshots_;
  const Path upload_records_;  // a file per upload, which names its snapshot
  std::optional<LockFile> lock_;
  MigrationTarget* const target_;
  ArrivalSpools* const spools_;
  Metrics metrics_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Upload>> uploads_;
  std::map<std::pair<std::string, Hash>, std::weak_ptr<Snapshot>> open_snapshots_;
  std::mutex removal_mutex_;
  std::deque<std::string> removals_;  // the IDs of the latest that succeeded
};

}  // namespace ckpt
