#pragma once

#include "core/os/procfs.h"
#include "core/pipeline/records.h"

namespace ckpt {

/// Whose snapshots may be opened. Restoring one runs its code.
enum class Trust {
  kAnyOwner,
  kMustBeOurs,
  /// As kMustBeOurs, but an encrypted snapshot may have been renamed. The caller checks its ID.
  kOursUnderAnyName,
};

struct DestinationFacts {
  std::vector<Blocker> blockers;
  std::uint64_t free_bytes = 0;
  bool in_memory = false;
  bool replaces_directory = false;  ///< One is there, and the snapshot would take its name.
};

/// Makes the files of an unfinished snapshot outlive their sink and this process, since they may
/// hold a job's only GPU state. A journal names them, and Drafts finds and removes them.
struct Draft {
  std::string id;  ///< Names the files of this writing of the snapshot. A copy has another.
  /// While one of these processes lives, nothing replaces or sweeps the files.
  std::vector<ProcessId> dependants;
  bool is_spool = false;  ///< It will never be committed.
};

/// Names the parts of a snapshot that Repository::check_parent() has found whole, as they were
/// then. A part that has changed since goes by another name.
using CheckedParts = std::vector<std::string>;

/// A repository ignores the options that it has no use for.
struct CreateOptions {
  bool replace = false;
  /// The address of an earlier snapshot in the same kind of repository, whose chunks need not be
  /// stored again. A server finds parents by itself.
  std::string parent;
  CheckedParts checked;        ///< Of `parent`, just now. These are not read again.
  std::optional<Draft> draft;  ///< For a directory.
  /// The name of a snapshot in the repository, just written, that has most of this one's chunks.
  /// They were checked a moment ago and the restore checks them again, so reusing them need not.
  std::string precopy;
  /// For a migration, the most bytes that the snapshot will take. It then need not be durable at
  /// its commit, since the job stays whole at its source until it runs at the target.
  std::uint64_t arriving_bytes = 0;
  std::uint64_t arriving_gpu_bytes =
      0;  ///< Those of them that the restored job will not keep in RAM.
  /// An encrypted snapshot reuses only records that this vouches for. It must outlive the sink.
  const Notary* notary = nullptr;
};

struct Listing {
  std::string name;
  Summary summary;
  std::string problem;        ///< If not empty, why there is no summary.
  bool hides_labels = false;  ///< It is encrypted, with a key that was not given.
};

/// Whether `error`, from opening or reading a snapshot, says that the snapshot is of no use.
inline bool is_unreadable(const Error& error) {
  return error.id() == ErrorId::kDamaged || error.id() == ErrorId::kIoError ||
         error.id() == ErrorId::kRenamed;
}

struct Copied {
  Manifest manifest;
  std::uint64_t reused_bytes = 0;  ///< As ChunkStore counts them.
};

/// A short text beside the snapshots, by which commands on any hosts agree with each other.
struct Note {
  std::string text;
  std::string version;         ///< Differs if the text does.
  std::optional<Error> doubt;  ///< Why it may not be ours: a user without the key may write it.
};

inline constexpr std::size_t kNoteBytesMax = 256 * kKiB;
/// What a note's file or object is called.
inline std::string note_file_name(const std::string& name) { return ".ckpt-" + name; }

/// Snapshots by name: in a directory, on a peer, in a bucket or in a pipe. Any thread may use it,
/// and it must outlive all that it returns.
class Repository {
 public:
  virtual ~Repository() = default;

  /// Where the snapshot is, as the user would spell it.
  virtual std::string address_of(const std::string& name) const = 0;
  /// Nothing unless it is in a directory on this host, where alone `recover` is sure to find it.
  virtual std::optional<Path> directory_of(const std::string& /*name*/) const { return {}; }

  /// Its committed snapshots whose names start with `prefix`, by name. It reads little of each.
  virtual std::vector<Listing> list(const std::string& prefix) = 0;
  /// What list() says of exactly that name: one listing, or none.
  std::vector<Listing> listings_of(const std::string& name) {
    std::vector<Listing> found = list(name);
    std::erase_if(found, [&](const Listing& one) { return one.name != name; });
    return found;
  }
  /// What list() would say of that one snapshot, if it is there and whole.
  virtual std::optional<Summary> look_up(const std::string& name) {
    for (Listing& one : listings_of(name)) {
      if (one.problem.empty()) return std::move(one.summary);
    }
    return std::nullopt;
  }
  /// Checks the manifest, the index and the packs' sizes. Refuses a name that has no snapshot.
  virtual Snapshot open(const std::string& name, Trust trust) = 0;
  /// Passes a snapshot's records to `sink` as they come, and commits it.
  using Relay = std::function<Copied(SnapshotSink& sink)>;
  /// Null unless the records come before their index, as in a pipe. The repository must outlive it.
  virtual Relay relay() { return nullptr; }
  /// Whether create() would succeed, and how much room there is. Changes nothing.
  virtual DestinationFacts examine(const std::string& name, bool replace) = 0;
  /// The snapshot appears, whole, at the sink's commit. A sink that is destroyed before then leaves
  /// nothing behind, unless it writes a Draft.
  virtual std::unique_ptr<SnapshotSink> create(const std::string& name,
                                               const CreateOptions& options) = 0;
  /// Does ahead of create() the reading with which a sink checks what it reuses from `name`, where
  /// that is this host's work. An interruption ends it early, with what it has by then. `notary`
  /// is as in CreateOptions.
  virtual CheckedParts check_parent(Pipeline& /*pipeline*/, const std::string& /*name*/,
                                    const Notary* /*notary*/) {
    return {};
  }
  /// Deletes a snapshot and harms no other. Refuses anything else, a suspended job's state, and a
  /// snapshot whose ID is not `id`, unless that is empty.
  virtual void remove(const std::string& name, const std::string& id) = 0;
  /// Removes what dead commands have left.
  virtual void sweep() = 0;

  /// The names under which it may have further snapshots, a level down.
  virtual std::vector<std::string> folders() { return {}; }
  /// Nothing only if there is none for certain.
  virtual std::optional<Note> read_note(const std::string& /*name*/) { return {}; }
  /// Replaces the note durably, if it still has `version`. An empty version stands for no note, and
  /// an empty `text`, which must be of one line, removes it.
  [[nodiscard]] virtual bool swap_note(const std::string& name, const std::string& /*version*/,
                                       const std::string& /*text*/) {
    throw Error(Outcome::kUsage, address_of(name) + " cannot hold a series",
                "Give a directory, or a name on a server or in a bucket.");
  }
};

}  // namespace ckpt
