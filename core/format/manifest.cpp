#include "core/format/manifest.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "core/base/error.h"
#include "core/base/ranges.h"
#include "core/format/index.h"
#include "core/format/json_fields.h"

namespace ckpt {

static auto names(StreamKind /*kind*/) {
  return std::array{"gpu-image",     "criu-file",  "shared-file",
                    "device-memory", "saved-file", "encrypted"};
}
static auto names(Attachment::Kind /*kind*/) {
  return std::array{"pipe", "terminal", "socket", "log"};
}
static auto names(RemadeFile::Kind /*kind*/) {
  return std::array{"semaphore",       "thread-file",       "foreign-mount",
                    "own-cgroup-file", "upper-cgroup-file", "outsider-file"};
}

template <typename Visit>
void fields(StreamInfo& stream, Visit visit) {
  visit("kind", stream.kind);
  visit("name", stream.name);
  visit("pid", stream.pid);
  visit("bytes", stream.bytes);
  visit("gpus", Optional(stream.gpus));
}

template <typename Visit>
void fields(FileInfo& file, Visit visit) {
  visit("name", file.name);
  visit("bytes", file.bytes);
}

template <typename Visit>
void fields(PackInfo& pack, Visit visit) {
  visit("name", pack.name);
  visit("bytes", pack.bytes);
  visit("shared", Optional(pack.shared));
  visit("etag", Optional(pack.etag));
}

template <typename Visit>
void fields(GpuInfo& gpu, Visit visit) {
  visit("uuid", gpu.uuid);
  visit("name", gpu.name);
  visit("total_bytes", gpu.total_bytes);
  visit("peers", Optional(gpu.peers));
}

template <typename Visit>
void fields(ProcessInfo& process, Visit visit) {
  visit("pid", process.pid);
  visit("parent", process.parent);
  visit("uid", process.uid);
  visit("command", process.command);
  visit("threads", process.threads);
  visit("driver_thread", process.driver_thread);
  visit("gpu_memory", process.gpu_memory);
  visit("stopped", Optional(process.is_stopped));
  visit("stop_signal", Optional(process.stop_signal));
  visit("shares_gpus", Optional(process.shares_gpus));
}

template <typename Visit>
void fields(ThreadSettings& settings, Visit visit) {
  visit("thread", settings.thread);
  visit("cpus", settings.cpus);
  visit("io_priority", settings.io_priority);
  visit("timer_slack", settings.timer_slack);
}

template <typename Visit>
void fields(KeyedRange& range, Visit visit) {
  visit("begin", range.begin);
  visit("end", range.end);
  visit("protection", range.protection);
  visit("key", range.key);
}

template <typename Visit>
void fields(BoundRange& range, Visit visit) {
  visit("begin", range.begin);
  visit("end", range.end);
  visit("policy", range.policy);
  visit("nodes", range.nodes);
}

template <typename Visit>
void fields(AddressRange& range, Visit visit) {
  visit("begin", range.begin);
  visit("end", range.end);
}

template <typename Visit>
void fields(ProcessLimits& limits, Visit visit) {
  visit("pid", limits.pid);
  visit("soft", limits.soft);
  visit("hard", limits.hard);
  visit("highest_fd", limits.highest_fd);
}

template <typename Visit>
void fields(ThreadState& state, Visit visit) {
  visit("thread", state.thread);
  visit("memory_policy", state.memory_policy);
  visit("memory_nodes", state.memory_nodes);
  visit("store_bypass", state.store_bypass);
  visit("indirect_branch", state.indirect_branch);
  visit("memory_error_rule", state.memory_error_rule);
  visit("traps_cycle_counter", state.traps_cycle_counter);
  visit("registers", state.registers);
  visit("may_use_amx", state.may_use_amx);
  visit("write_execute_rule", state.write_execute_rule);
  visit("merges_pages", state.merges_pages);
  visit("future_locks", state.future_locks);
  visit("protection_keys", state.protection_keys);
  visit("keyed_ranges", state.keyed_ranges);
  visit("bound_ranges", Optional(state.bound_ranges));
  visit("sealed_ranges", Optional(state.sealed_ranges));
  visit("lazily_locked_ranges", Optional(state.lazily_locked_ranges));
}

template <typename Visit>
void fields(Attachment& attachment, Visit visit) {
  visit("kind", attachment.kind);
  visit("pid", attachment.pid);
  visit("fd", attachment.fd);
  visit("flags", attachment.flags);
  visit("id", attachment.id);
  visit("socket_type", Optional(attachment.socket_type));
  visit("peer", Optional(attachment.peer));
  visit("unread", Optional(attachment.unread));
}

template <typename Visit>
void fields(NeededFile& file, Visit visit) {
  visit("path", file.path);
  visit("directory", file.is_directory);
  visit("mode", file.mode);
  visit("bytes", file.bytes);
  visit("inode", file.inode);
  visit("modified", file.modified);
  visit("sample", file.sample);
  visit("written", file.is_written);
  visit("locked", file.is_locked);
  visit("changed", Optional(file.changed));
  visit("content", Optional(file.content));
  visit("stored_to", Optional(file.is_stored_to));
  visit("times_tell", Optional(file.times_tell));
}

template <typename Visit>
void fields(NeededNode& node, Visit visit) {
  visit("path", node.path);
  visit("type", node.type);
}

template <typename Visit>
void fields(RemadeFile& file, Visit visit) {
  visit("kind", file.kind);
  visit("pid", file.pid);
  visit("fd", file.fd);
  visit("flags", file.flags);
  visit("value", file.value);
  visit("path", file.path);
  visit("id", file.id);
  visit("content", Optional(file.content));
}

template <typename Visit>
void fields(SharedFile& file, Visit visit) {
  visit("names", file.names);
  visit("stream", file.stream);
  visit("mode", file.mode);
  visit("uid", file.uid);
  visit("gid", file.gid);
  visit("written", file.is_written);
  visit("knows_attributes", Optional(file.knows_attributes));
  visit("attributes", Optional(file.attributes));
}

template <typename Visit>
void fields(SavedFile& file, Visit visit) {
  visit("path", file.path);
  visit("mode", file.mode);
  visit("uid", file.uid);
  visit("gid", file.gid);
  visit("accessed", file.accessed);
  visit("modified", file.modified);
  visit("changed", file.changed);
  visit("inode", file.inode);
  visit("stream", file.stream);
  visit("target", file.target);
  visit("times_tell", Optional(file.times_tell));
  visit("attribute_set", Optional(file.attribute_set));
}

template <typename Visit>
void fields(ContainerInfo& container, Visit visit) {
  visit("root", container.root);
  visit("mounts", container.mounts);
  visit("own_network", container.has_own_network);
  visit("deleted", container.deleted);
  visit("terms", container.terms);
}

template <typename Visit>
void fields(ListeningSocket& socket, Visit visit) {
  visit("pid", socket.pid);
  visit("fd", socket.fd);
  visit("flags", socket.flags);
  visit("id", socket.id);
  visit("at", socket.at);
}

template <typename Visit>
void fields(SocketOption& option, Visit visit) {
  visit("pid", option.pid);
  visit("fd", option.fd);
  visit("level", option.level);
  visit("name", option.name);
  visit("value", option.value);
  visit("interface", option.interface);
}

template <typename Visit>
void fields(SocketNames& socket, Visit visit) {
  visit("pid", socket.pid);
  visit("fd", socket.fd);
  visit("names", socket.names);
}

template <typename Visit>
void fields(SpentWatches& epoll, Visit visit) {
  visit("pid", epoll.pid);
  visit("fd", epoll.fd);
  visit("watched", epoll.watched);
}

template <typename Visit>
void fields(HostInfo& host, Visit visit) {
  visit("name", host.name);
  visit("kernel", host.kernel);
  visit("cpu", host.cpu);
  visit("cpu_features", host.cpu_features);
  visit("criu", host.criu);
  visit("driver", host.driver);
  visit("gpus", host.gpus);
}

template <typename Visit>
void fields(Manifest& manifest, Visit visit) {
  visit("id", manifest.id);
  visit("kind", manifest.kind);
  visit("created", manifest.created);
  visit("writer", manifest.writer);
  visit("engine", manifest.engine);
  visit("host", manifest.host);
  visit("processes", manifest.processes);

  visit("attachments", manifest.attachments);
  visit("needed_files", Optional(manifest.needed_files));
  visit("shared_files", Optional(manifest.shared_files));
  visit("listeners", Optional(manifest.listeners));
  visit("frozen", Optional(manifest.frozen));
  visit("needed_nodes", Optional(manifest.needed_nodes));
  visit("remade_files", Optional(manifest.remade_files));
  visit("terminals", Optional(manifest.terminals));
  visit("thread_settings", Optional(manifest.thread_settings));
  visit("thread_states", Optional(manifest.thread_states));
  visit("limits", Optional(manifest.limits));
  visit("listening_sockets", Optional(manifest.listening_sockets));
  visit("socket_options", Optional(manifest.socket_options));
  visit("socket_files", Optional(manifest.socket_files));
  visit("datagram_senders", Optional(manifest.datagram_senders));
  visit("spent_watches", Optional(manifest.spent_watches));
  visit("group", Optional(manifest.group));
  visit("labels", Optional(manifest.labels));
  visit("suspension", Optional(manifest.suspension));
  visit("saved_paths", Optional(manifest.saved_paths));
  visit("saved_files", Optional(manifest.saved_files));
  visit("directories", Optional(manifest.directories));
  visit("attribute_sets", Optional(manifest.attribute_sets));
  visit("container", Optional(manifest.container));
  visit("kept_connections", Optional(manifest.has_kept_connections));
  visit("descent", Optional(manifest.descent));
  visit("sealed", Optional(manifest.sealed));
  visit("voucher", Optional(manifest.voucher));
  visit("streams", manifest.streams);
  visit("packs", manifest.packs);
  visit("index", manifest.index);
  visit("index_hash", manifest.index_hash);
}

namespace {

constexpr std::string_view kOpening = "{\n  \"format\": \"ckpt\",\n  \"version\": ";
constexpr std::string_view kChecksumKey = ",\n  \"checksum\": \"";
constexpr std::string_view kHashAlgorithm = "xxh3-128";
constexpr std::size_t kChecksumDigits = 32;

// It is equally long in every format.
std::string opening(std::uint64_t format = kFormatVersion) {
  return fmt::format("{}{}{}", kOpening, format, kChecksumKey);
}

// The checksum covers the whole file with its own digits set to '0'.
std::string checksum_of(std::string text) {
  text.replace(opening().size(), kChecksumDigits, kChecksumDigits, '0');
  return to_hex(hash_of(text_bytes(text)));
}

std::string hash_of_summary(const Json& summary) {
  return to_hex(hash_of(text_bytes(summary.dump())));
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() <= 255 && name[0] != '.' && is_made_of(name, ".-_");
}

bool is_normal(const Path& path) {
  return path.is_absolute() && path.has_filename() &&
         path.native() == path.lexically_normal().native() &&
         path.native().find('\0') == std::string::npos;
}

bool is_sound(const SavedFile& file, const Manifest& manifest) {
  const bool has_content = file.stream < manifest.streams.size() &&
                           manifest.streams[file.stream].kind == StreamKind::kSavedFile;
  return is_normal(file.path) && !manifest.saved_path_of(file.path).empty() &&
         file.attribute_set <= manifest.attribute_sets.size() &&
         (S_ISREG(file.mode) ? has_content
                             : S_ISDIR(file.mode) || S_ISLNK(file.mode) || S_ISFIFO(file.mode));
}

// What breaks the format's limits, or nothing.
const char* broken_limit(const Manifest& manifest) {
  if (manifest.processes.empty()) return "it has no process";
  if (manifest.processes.size() > kProcessesMax) return "it has too many processes";
  if (manifest.streams.size() > kStreamsMax) return "it has too many streams";
  if (manifest.host.gpus.size() > kGpusMax) return "it has too many GPUs";
  if (manifest.packs.size() > kPacksMax) return "it has too many packs";
  if (manifest.index.bytes > kIndexBytesMax) return "it has too many extents";
  if (!is_plain_name(manifest.id) || !is_plain_name(manifest.index.name)) return "a name is bad";
  for (const PackInfo& pack : manifest.packs) {
    if (!is_plain_name(pack.name)) return "a pack's name is bad";
    if (pack.bytes > kPackBytesMax) return "a pack is too big";
  }
  for (const StreamInfo& stream : manifest.streams) {
    if (stream.bytes > kStreamBytesMax) return "a stream is too big";
  }
  for (const ProcessInfo& process : manifest.processes) {
    if (process.pid == 0) return "a process has no PID";
    if (process.gpu_memory.size() > kGpusMax) return "it has too many GPUs";
  }
  for (const SharedFile& file : manifest.shared_files) {
    if (file.names.empty() || file.stream >= manifest.streams.size()) return "a shared file is bad";
  }
  for (const SocketNames& socket : manifest.socket_files) {
    if (socket.names.empty()) return "a socket's file is bad";
  }
  for (const ProcessLimits& limits : manifest.limits) {
    if (limits.soft.size() != limits.hard.size()) return "a process's limits are bad";
  }
  const std::size_t nodes = manifest.group.addresses.size();
  if (manifest.group.rank >= std::max<std::size_t>(nodes, 1) ||
      std::ranges::any_of(manifest.group.links,
                          [&](const NodeLink& link) { return link.rank >= nodes; }))
    return "a node's rank is bad";
  if (manifest.labels.size() > kLabelsMax) return "it has too many labels";
  if (manifest.saved_paths.size() > kSavedPathsMax || manifest.saved_files.size() > kSavedFilesMax)
    return "it has too many files";
  if (!std::ranges::all_of(manifest.saved_paths, is_normal) ||
      !std::ranges::all_of(manifest.container.deleted, is_normal))
    return "a saved path is bad";
  for (const SavedFile& file : manifest.saved_files) {
    if (!is_sound(file, manifest)) return "a saved file is bad";
  }
  for (const SavedFile& directory : manifest.directories) {
    if (!is_normal(directory.path) || directory.attribute_set > manifest.attribute_sets.size())
      return "a directory is bad";
  }
  return nullptr;
}

}  // namespace

bool Manifest::has_device_memory() const {
  return std::ranges::count(streams, StreamKind::kDeviceMemory, &StreamInfo::kind) > 0;
}

bool lies_within(std::string_view path, std::string_view top) {
  return path.starts_with(top) && (path.size() == top.size() || path[top.size()] == '/');
}

std::string_view Manifest::saved_path_of(std::string_view path) const {
  for (const std::string& top : saved_paths) {
    if (lies_within(path, top)) return top;
  }
  return {};
}

bool Manifest::is_all_root() const {
  return std::ranges::all_of(processes,
                             [](const ProcessInfo& process) { return process.uid == 0; });
}

std::uint64_t Manifest::raw_bytes() const { return sum_of(streams, &StreamInfo::bytes); }

std::uint64_t Manifest::stored_bytes() const {
  return index.bytes + sum_of(packs, &PackInfo::bytes);
}

std::uint64_t Manifest::shared_bytes() const {
  return sum_of(packs, [](const PackInfo& pack) { return pack.shared ? pack.bytes : 0; });
}

std::string_view to_string(SnapshotKind kind) {
  return names(kind).at(static_cast<std::size_t>(kind));
}

std::string serialize_manifest(const Manifest& manifest) {
  Json json = {{"format", "ckpt"},
               {"version", manifest.format},
               {"checksum", std::string(kChecksumDigits, '0')},
               {"hash", kHashAlgorithm}};
  // A server hands out the manifest of a stored snapshot in the format that it has.
  if (manifest.format >= 2) {
    json["summary"] = to_json_value(summary_of(manifest));
    json["summary_hash"] = hash_of_summary(json["summary"]);
  }
  json.update(to_json_value(manifest));
  std::string text = json.dump(2) + "\n";
  const char* broken = text.size() > kManifestBytesMax || !has_modest_shape(text)
                           ? "its manifest is too big"
                           : broken_limit(manifest);
  if (broken != nullptr) {
    throw Error(Outcome::kUndone, fmt::format("the snapshot cannot be stored: {}", broken),
                "Save a smaller job; docs/format.md lists the limits.", ErrorId::kTooBig);
  }
  // A value that the reader refuses, such as a negative one, must fail while the job still lives.
  Manifest read_back{.format = manifest.format};
  from_json_value(Json::parse(text), read_back);
  text.replace(opening().size(), kChecksumDigits, checksum_of(text));
  return text;
}

Summary summary_of(const Manifest& manifest) {
  return {manifest.id,     manifest.kind,        manifest.created,        manifest.frozen,
          manifest.labels, manifest.raw_bytes(), manifest.stored_bytes(), manifest.sealed};
}

std::optional<Summary> parse_summary(std::string_view start) {
  const std::size_t end = start.find(",\n  \"id\": ");
  if (!start.starts_with(opening()) || end == std::string_view::npos || !has_modest_shape(start))
    return std::nullopt;
  try {
    const Json json = Json::parse(std::string(start.substr(0, end)) + "}");
    if (json.at("summary_hash") != hash_of_summary(json.at("summary"))) return std::nullopt;
    Summary summary;
    from_json_value(json.at("summary"), summary);
    return summary;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

Manifest parse_manifest(std::string_view text, const std::string& name) {
  if (text.size() > kManifestBytesMax) throw damage(name, "it is too big");
  if (!text.starts_with(kOpening)) throw damage(name, "it is not a ckpt manifest");
  const auto version = leading_number(text.substr(kOpening.size()));
  if (version && (*version < 1 || *version > kFormatVersion)) {
    throw Error(Outcome::kDamaged,
                fmt::format("{} has format version {}; this ckpt reads versions 1 to {}", name,
                            *version, kFormatVersion),
                "Use the ckpt release that wrote it, or a later one.", ErrorId::kVersionMismatch);
  }
  if (!version || !text.starts_with(opening(*version)) ||
      text.size() < opening().size() + kChecksumDigits ||
      text.substr(opening().size(), kChecksumDigits) != checksum_of(std::string(text))) {
    throw damage(name, "its checksum does not match");
  }
  if (!has_modest_shape(text))
    throw damage(name, "it has too many values, or nests them too deeply");

  Manifest manifest{.format = static_cast<std::uint32_t>(*version)};
  try {
    const Json json = Json::parse(text);
    if (json.at("hash").get<std::string>() != kHashAlgorithm) {
      throw std::range_error("unknown hash algorithm");
    }
    from_json_value(json, manifest);
  } catch (const std::exception& error) {
    throw damage(name, error.what());
  }
  if (const char* broken = broken_limit(manifest)) throw damage(name, broken);
  return manifest;
}

}  // namespace ckpt
