#pragma once

#include <optional>

#include "core/resources/job_resources.h"

// A TCP connection to the outside cannot go into a snapshot, since its peer moves on. But it can
// outlive the job on this host: a small process, the keeper, holds the socket itself, and the
// kernel goes on answering the peer. One party at a time has a socket, and a restore takes it away
// from the keeper before the job runs. So whatever dies, no snapshot gets a connection that has
// been used since; at worst it is closed.
namespace ckpt {

/// The connections of one snapshot, while this process has them. They close with it.
class KeptConnections {
 public:
  struct Connection {
    pid_t pid = 0;  ///< As in the snapshot.
    int fd = 0;
    bool reuses_address = false;
  };

  /// Copies those of a frozen job, and changes nothing.
  KeptConnections(const std::string& snapshot_id, const JobSockets& sockets);
  /// Takes them from their keeper, and ends that. Nothing if this host has none.
  static std::optional<KeptConnections> take(const std::string& snapshot_id);

  std::size_t count() const { return sockets_.size(); }

  /// Once the job and CRIU have ended: starts a keeper, which closes them after `lifetime`.
  void keep_for(Duration lifetime);

  /// They stay ours until give_to_job().
  void add_to(StandIns& stand_ins) const;
  /// Just before the restored job runs.
  void give_to_job();
  /// For a restore that has failed. Unless the job got them, a keeper has them again for the
  /// rest of their time.
  void put_back() noexcept;

 private:
  explicit KeptConnections(const std::string& snapshot_id);
  void start_keeper();

  Path record_;
  std::uint64_t until_ = 0;  ///< Nanoseconds since 1970.
  std::vector<Connection> connections_;
  std::vector<UniqueFd> sockets_;  ///< One for each of those.
};

/// A keeper is this program, started again. If that is why it runs, this plays that part and
/// returns its exit status.
std::optional<int> run_as_keeper();

}  // namespace ckpt
