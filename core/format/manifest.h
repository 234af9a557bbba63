#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/format/hash.h"
#include "core/format/limits.h"

// What a snapshot holds. docs/format.md describes the file, and manifest.cpp gives each member its
// name there. Strings are arbitrary bytes.
namespace ckpt {

enum class SnapshotKind { kJob, kGpuState };
enum class StreamKind { kGpuImage, kCriuFile, kSharedFile, kDeviceMemory, kSavedFile, kEncrypted };

struct KeyValue {
  std::string key;
  std::string value;

  auto operator<=>(const KeyValue&) const = default;
};

/// A file's extended attributes, its ACLs among them, by name.
using Attributes = std::vector<KeyValue>;

/// The memory that one process holds on one GPU.
struct GpuUse {
  std::string uuid;
  std::uint64_t bytes = 0;

  bool operator==(const GpuUse&) const = default;
};

struct StreamInfo {
  StreamKind kind = StreamKind::kCriuFile;
  std::string name;
  int pid = 0;
  std::uint64_t bytes = 0;
  /// Of device memory: where its parts were, in their order. Empty if its tracker cannot take
  /// memory that was filled for it.
  std::vector<GpuUse> gpus;

  bool operator==(const StreamInfo&) const = default;
};

struct FileInfo {
  std::string name;
  std::uint64_t bytes = 0;

  bool operator==(const FileInfo&) const = default;
};

struct PackInfo {
  std::string name;
  std::uint64_t bytes = 0;
  bool shared = false;  ///< Taken over from another snapshot, so some of it may be unused.
  std::string etag;     ///< What an object store called its content.

  bool operator==(const PackInfo&) const = default;
};

struct GpuInfo {
  std::string uuid;
  std::string name;
  std::uint64_t total_bytes = 0;
  std::vector<std::string> peers;  ///< The UUIDs of the GPUs whose memory it can reach.

  bool operator==(const GpuInfo&) const = default;
};

/// What a thread has set for itself that CRIU does not keep. Empty or 0 means the default.
struct ThreadSettings {
  int thread = 0;
  std::vector<int> cpus;
  int io_priority = 0;
  std::uint64_t timer_slack = 0;  ///< Nanoseconds.

  bool operator==(const ThreadSettings&) const = default;
};

/// Memory that has a protection key. The last two are as given to pkey_mprotect(2).
struct KeyedRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  int protection = 0;
  int key = 0;

  bool operator==(const KeyedRange&) const = default;
};

/// Memory that has a NUMA policy of its own, as given to mbind(2).
struct BoundRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  int policy = 0;
  std::vector<int> nodes;

  bool operator==(const BoundRange&) const = default;
};

struct AddressRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  std::uint64_t bytes() const { return end - begin; }
  bool operator==(const AddressRange&) const = default;
};

/// What a thread has asked of the kernel or holds in registers, that CRIU does not keep and only a
/// call by the thread itself can bring back. Empty or 0 means the default.
struct ThreadState {
  int thread = 0;
  int memory_policy = 0;  ///< As given to set_mempolicy(2), with its flags.
  std::vector<int> memory_nodes;
  int store_bypass = 0;  ///< As given to PR_SET_SPECULATION_CTRL, like the next.
  int indirect_branch = 0;
  int memory_error_rule = 2;  ///< As given to PR_MCE_KILL_SET, to which 2 is the default.
  bool traps_cycle_counter = false;
  std::vector<std::uint64_t> registers;  ///< Its XSAVE area, if that has AMX's tiles or later.

  // Of the whole process, in the entry of its main thread.
  bool may_use_amx = false;
  int write_execute_rule = 0;  ///< As given to PR_SET_MDWE.
  bool merges_pages = false;
  int future_locks = 0;     ///< As given to mlockall(2).
  int protection_keys = 0;  ///< A bit for each that it has allocated.
  std::vector<KeyedRange> keyed_ranges;
  std::vector<BoundRange> bound_ranges;
  std::vector<AddressRange> sealed_ranges;
  std::vector<AddressRange> lazily_locked_ranges;  ///< With MLOCK_ONFAULT.

  bool operator==(const ThreadState&) const = default;
};

struct ProcessInfo {
  int pid = 0;
  int parent = 0;
  std::uint32_t uid = 0;
  std::vector<std::string> command;
  std::vector<int> threads;
  int driver_thread = 0;  ///< 0 for a process without CUDA.
  std::vector<GpuUse> gpu_memory;
  bool is_stopped = false;  ///< By a signal, before ckpt came.
  int stop_signal = 0;      ///< Which, if that is known.
  bool shares_gpus = false;

  bool operator==(const ProcessInfo&) const = default;
};

struct ProcessLimits {
  int pid = 0;
  std::vector<std::uint64_t> soft;  ///< By the numbers of getrlimit(2), like the next.
  std::vector<std::uint64_t> hard;
  int highest_fd = 0;

  bool operator==(const ProcessLimits&) const = default;
};

/// A descriptor that connects the job to the world outside it, and is connected anew at restore.
struct Attachment {
  enum class Kind { kPipe, kTerminal, kSocket, kLog };

  Kind kind = Kind::kPipe;
  int pid = 0;
  int fd = 0;
  int flags = 0;        ///< As given to open(2).
  std::string id;       ///< CRIU's name for the open file; for a log, its path.
  int socket_type = 1;  ///< As given to socket(2).
  std::string peer;     ///< The address that a datagram socket sends to, as in sun_path.
  std::string unread;   ///< Of a stream socket that is some process's standard input.

  bool operator==(const Attachment&) const = default;
};

/// A file or directory that the job has open or mapped, and that the snapshot does not hold.
/// `sample` hashes its first and then its last 16 KiB, each padded with zeros to that size.
/// `content` hashes the hashes of its pieces of 2 MiB.
struct NeededFile {
  std::string path;
  bool is_directory = false;
  std::uint32_t mode = 0;
  std::uint64_t bytes = 0;
  std::uint64_t inode = 0;
  std::uint64_t modified = 0;  ///< Nanoseconds since 1970.
  Hash sample;                 ///< Of its first and last bytes.
  bool is_written = false;     ///< The job has it open or mapped for writing.
  bool is_locked = false;      ///< The job has an exclusive lock on it.
  std::uint64_t changed = 0;   ///< The inode's time of change; 0 if only `sample` was taken.
  Hash content;                ///< Of all its bytes; zero if they were not read.
  bool is_stored_to = false;   ///< Through a shared mapping, which need not change its times.
  bool times_tell = false;     ///< Any later write has changed `changed`.

  bool operator==(const NeededFile&) const = default;
};

/// A FIFO, or a file of /proc or /sys, that the job has open, or anything that it watches. It need
/// only be there.
struct NeededNode {
  std::string path;
  std::uint32_t type = 0;  ///< The S_IFMT bits of its mode.

  auto operator<=>(const NeededNode&) const = default;
};

/// An open file that CRIU would get wrong, and that ckpt makes again.
struct RemadeFile {
  enum class Kind {
    kSemaphore,        ///< An eventfd, whose count is `value`.
    kThreadFile,       ///< A thread's `path` in /proc, at position `value`.
    kForeignMount,     ///< `path`, opened through another namespace's mount. CRIU calls it `id`.
    kOwnCgroupFile,    ///< `path` in the process's cgroup, at position `value`.
    kUpperCgroupFile,  ///< The same in a cgroup above that.
    kOutsiderFile,     ///< `path` in /proc, about a process that started at the time `value`.
  };

  Kind kind = Kind::kSemaphore;
  int pid = 0;
  int fd = 0;
  int flags = 0;
  std::uint64_t value = 0;
  std::string path;
  std::string id;
  std::string content;  ///< Of a cgroup's file.

  bool operator==(const RemadeFile&) const = default;
};

/// A file in /dev/shm, which the snapshot holds.
struct SharedFile {
  std::vector<std::string> names;  ///< Paths, all of one inode.
  std::uint32_t stream = 0;
  std::uint32_t mode = 0;
  std::uint32_t uid = 0;
  std::uint32_t gid = 0;
  bool is_written = false;
  bool knows_attributes = false;
  Attributes attributes;

  bool operator==(const SharedFile&) const = default;
};

/// A file, directory, symbolic link or FIFO that the user had the snapshot take.
struct SavedFile {
  std::string path;
  std::uint32_t mode = 0;  ///< With its type.
  std::uint32_t uid = 0;
  std::uint32_t gid = 0;
  std::uint64_t accessed = 0;  ///< Nanoseconds since 1970, in two's complement.
  std::uint64_t modified = 0;
  std::uint64_t changed = 0;  ///< 0 unless `times_tell`.
  std::uint64_t inode = 0;
  std::uint32_t stream = 0;  ///< Of a regular file. Hard links have the same.
  std::string target;        ///< Of a symbolic link.
  bool times_tell = false;   ///< Any later write has changed `changed`.
  /// Its place in the manifest's `attribute_sets`, from 1. 0 if they are unknown.
  std::uint32_t attribute_set = 0;

  bool operator==(const SavedFile&) const = default;
};

/// A socket address that the job is bound to, and needs again.
struct Listener {
  std::string address;  ///< An IP address, a path, or "@" and an abstract name.
  std::uint16_t port = 0;
  int type = 0;  ///< As given to socket(2).

  auto operator<=>(const Listener&) const = default;
};

/// A TCP connection, as one of its ends sees it.
struct TcpEnds {
  Listener near;
  Listener far;

  TcpEnds mirrored() const { return {far, near}; }
  auto operator<=>(const TcpEnds&) const = default;
};

/// A TCP connection to another node of the job.
struct NodeLink {
  int pid = 0;
  int fd = 0;
  std::uint64_t inode = 0;
  TcpEnds ends;
  std::uint32_t rank = 0;  ///< Of that node.

  bool operator==(const NodeLink&) const = default;
};

/// One node's place in a job on several.
struct GroupInfo {
  std::uint32_t rank = 0;
  std::vector<std::string> addresses;  ///< Of all nodes, by rank. None for any other job.
  std::vector<std::string> parts;      ///< In node 0's alone: the ID of each node's snapshot.
  std::vector<NodeLink> links;
  std::string address_book;                   ///< See core/tracker/address_book.h.
  std::vector<std::string> former_addresses;  ///< Of this node, the first start's first.

  bool operator==(const GroupInfo&) const = default;
};

/// The descriptor by which the job is bound to `at`.
struct ListeningSocket {
  int pid = 0;
  int fd = 0;
  int flags = 0;
  std::string id;  ///< As /proc names it.
  Listener at;

  bool operator==(const ListeningSocket&) const = default;
};

/// One that CRIU does not keep, as given to setsockopt(2).
struct SocketOption {
  int pid = 0;
  int fd = 0;
  int level = 0;
  int name = 0;
  std::string value;
  std::string interface;  ///< The one whose number `value` starts with, if any.

  bool operator==(const SocketOption&) const = default;
};

/// Some names that go with one of the job's Unix sockets.
struct SocketNames {
  int pid = 0;
  int fd = 0;
  std::vector<std::string> names;

  bool operator==(const SocketNames&) const = default;
};

/// The one-shot watches of an epoll that have fired, by the descriptors that they watch.
struct SpentWatches {
  int pid = 0;
  int fd = 0;
  std::vector<int> watched;

  bool operator==(const SpentWatches&) const = default;
};

/// A job that is a whole container. Paths on the host are as they were when it was saved. Its saved
/// files are under their paths on the host, and its needed files under those in the container.
/// Each term is the SHA-256 of a part of its spec, with two exceptions. "image's content" is the
/// digest of its image, and the empty "variables" says that there is a term "variable NAME" for
/// each variable that is compared.
struct ContainerInfo {
  std::string root;              ///< On the host. Empty for any other job.
  std::vector<KeyValue> mounts;  ///< From the host: the path in the container, and the source.
  bool has_own_network = false;
  std::vector<std::string> deleted;  ///< Paths of its image, but for the saved files among them.
  std::vector<KeyValue> terms;       ///< See ContainerSpec.

  bool operator==(const ContainerInfo&) const = default;
};

struct HostInfo {
  std::string name;
  std::string kernel;
  std::string cpu;
  std::vector<std::string> cpu_features;
  std::string criu;
  std::string driver;  ///< Empty for a job without CUDA.
  std::vector<GpuInfo> gpus;

  bool operator==(const HostInfo&) const = default;
};

struct Manifest {
  std::string id;
  SnapshotKind kind = SnapshotKind::kJob;
  std::string created;
  std::string writer;
  std::string engine;
  HostInfo host;
  std::vector<ProcessInfo> processes;  ///< The root first.

  std::vector<Attachment> attachments;
  std::vector<NeededFile> needed_files;
  std::vector<SharedFile> shared_files;
  std::vector<Listener> listeners;
  std::vector<StreamInfo> streams;  ///< A stream's number is its position here.
  std::vector<PackInfo> packs;
  FileInfo index;
  Hash index_hash;
  std::uint32_t format = kFormatVersion;
  std::uint64_t frozen = 0;  ///< When, in nanoseconds since 1970.
  std::vector<NeededNode> needed_nodes;
  std::vector<RemadeFile> remade_files;
  std::vector<int> terminals;  ///< The numbers of the job's own pseudo-terminals.
  std::vector<ThreadSettings> thread_settings;
  std::vector<KeyValue> labels;
  /// If the job was suspended to a directory, the id by which its processes know their GPU state.
  std::string suspension;
  std::vector<std::string> saved_paths;  ///< None lies within another.
  std::vector<SavedFile> saved_files;    ///< All at and under those, parents first.
  std::string sealed;  ///< Empty unless it is encrypted. See core/encryption/envelope.h.
  ContainerInfo container;
  bool has_kept_connections = false;  ///< See core/resources/sockets/kept_connections.h.
  std::vector<ThreadState> thread_states;
  std::vector<Attributes> attribute_sets;  ///< Each once, since most files have the same.
  /// Directories that a restore makes if they are missing: those above the saved paths, and those
  /// that the job holds in /dev/shm.
  std::vector<SavedFile> directories;
  std::string voucher;  ///< In a bucket, for the packs' ETags and the index. See Notary.
  /// The job's lives, each from a start or a restore on, with the one that was saved last. See
  /// core/resources/identity/identity.h.
  std::vector<std::string> descent;
  std::vector<ProcessLimits> limits;
  std::vector<ListeningSocket> listening_sockets;
  std::vector<SocketOption> socket_options;
  std::vector<SocketNames> socket_files;  ///< The paths of each whose file was renamed or linked.
  /// Where each datagram that waits in a socket has come from, as in sun_path.
  std::vector<SocketNames> datagram_senders;
  std::vector<SpentWatches> spent_watches;
  GroupInfo group;

  bool is_container() const { return !container.root.empty(); }
  bool has_device_memory() const;
  /// The saved path that `path` is, or lies under; empty if there is none.
  std::string_view saved_path_of(std::string_view path) const;
  bool is_all_root() const;
  std::uint64_t raw_bytes() const;
  std::uint64_t stored_bytes() const;
  /// The part of those that is in shared packs.
  std::uint64_t shared_bytes() const;
  bool operator==(const Manifest&) const = default;
};

/// What a listing needs of a manifest.
struct Summary {
  std::string id;
  SnapshotKind kind = SnapshotKind::kJob;
  std::string created;
  std::uint64_t frozen = 0;
  std::vector<KeyValue> labels;
  std::uint64_t raw_bytes = 0;
  std::uint64_t stored_bytes = 0;
  std::string sealed;

  bool operator==(const Summary&) const = default;
};

Summary summary_of(const Manifest& manifest);
/// From the first kSummaryBytesMax of a manifest's text. Nothing if they hold no intact one, as in
/// format 1.
std::optional<Summary> parse_summary(std::string_view start);
inline constexpr std::size_t kSummaryBytesMax = 8 * kKiB;

/// Whether `path` is `top` or lies under it. Both must be absolute and normal.
bool lies_within(std::string_view path, std::string_view top);

std::string_view to_string(SnapshotKind kind);

/// Throws if the manifest exceeds the format's limits.
std::string serialize_manifest(const Manifest& manifest);

/// Checks version, checksum and limits. Throws a kDamaged error that names `name`.
Manifest parse_manifest(std::string_view text, const std::string& name);

}  // namespace ckpt
