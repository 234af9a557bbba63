#pragma once

#include "core/criu/tcp.h"
#include "core/job/group/address_book.h"
#include "core/job/group/link_guard.h"

namespace ckpt {

/// What a restore does for one node of a job on several, in this order. None of the job's
/// connections sends a packet, and none of its threads runs, until all nodes have been built.
class Rejoining {
 public:
  /// Of the container that the job is to be. Each is empty where it has the host's.
  struct Surroundings {
    Path bundle;
    std::optional<Path> network;
  };

  /// Refuses unless `manifest` is of that seat's node. Gives its listeners their new addresses.
  /// Keeps the references, but for the last.
  Rejoining(const Context& context, const Seat& seat, Manifest& manifest,
            const Surroundings& surroundings);

  /// Before CRIU starts. Throws a kDamaged error if the nodes have parts of different snapshots.
  const NewAddresses& clear_way();
  /// CRIU has built the job, whose top process is `top`.
  void note_processes(ProcessId top, const PidMap& pids);
  /// Just before the job runs. Only the first call counts.
  void open();

  /// How long open() may wait.
  Duration patience() const { return council_.seat().patience * (Council::kLongStepFactor + 2); }

 private:
  void await_end_of_old_connections(const std::vector<TcpEnds>& connections) const;

  const Context& context_;
  const Manifest& manifest_;
  Council council_;
  const Namespaces network_;
  const Path address_books_;
  NewAddresses addresses_;
  LinkGuard guard_{council_, network_};
  KnownAt known_at_;
  std::string connection_lines_;
  PidMap pids_;
  bool is_open_ = false;
};

/// Why the snapshot cannot be restored on that many nodes, if it cannot.
std::optional<Blocker> other_node_count(const Manifest& manifest, std::size_t nodes);

}  // namespace ckpt
