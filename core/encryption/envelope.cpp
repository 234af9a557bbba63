#include "core/encryption/envelope.h"

#include <fmt/format.h>
#include <openssl/crypto.h>

#include "core/format/index.h"
#include "core/format/json_fields.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

constexpr std::uint32_t kRecordsStream = 0;
constexpr std::uint32_t kDescriptionStream = 1;
// Records move as they are committed, so the inner index finds them by their names.
constexpr RecordLocation kAnywhere{0, kRecordAlignment, 0};

// Vouches for all the rest.
struct Root {
  Summary summary;
  std::uint64_t manifest_bytes = 0;
  std::uint64_t description_bytes = 0;  // the manifest and then the index
  std::string description_sha256;
  std::string binding;
};

template <typename Visit>
void fields(Root& root, Visit visit) {
  visit("summary", root.summary);
  visit("manifest_bytes", root.manifest_bytes);
  visit("description_bytes", root.description_bytes);
  visit("description_sha256", root.description_sha256);
  visit("address", Optional(root.binding));
}

std::string context_of(const Summary& stored) {
  return fmt::format("root {} {} {}", stored.id, to_string(stored.kind), stored.created);
}

std::optional<Root> open_root(const Keyring& keyring, const Summary& stored) {
  const auto text = keyring.open_text(sealed_message(stored.sealed), context_of(stored));
  return text ? std::optional(parse_as<Root>(*text)) : std::nullopt;
}

void append(Manifest& envelope, std::vector<Extent>& all, std::uint32_t stream, Extent extent) {
  std::uint64_t& size = envelope.streams[stream].bytes;
  extent.sequence = size == 0 ? 0 : all.back().sequence + 1;
  extent.stream = stream;
  extent.offset = std::exchange(size, size + extent.length);
  all.push_back(extent);
}

void take_storage_of(const Manifest& envelope, Manifest& manifest) {
  manifest.packs = envelope.packs;
  manifest.index = envelope.index;
  manifest.index_hash = envelope.index_hash;
  manifest.sealed = envelope.sealed;
}

std::vector<std::byte> read_description(Pipeline& pipeline, Snapshot& envelope, const Root& root,
                                        const std::string& name) {
  require_memory(3 * root.description_bytes, "the snapshot's index");
  std::vector<std::byte> description(root.description_bytes);
  const std::span<const Extent> parts =
      extents_of_stream(envelope.chunks.extents, kDescriptionStream);
  pipeline.for_each(parts.size(), [&](std::size_t i) {
    const Extent& part = parts[i];
    if (part.is_zero() || part.offset + part.length > description.size())
      throw damage(name, "its index has been changed");
    const Bytes record = pipeline.read_record(*envelope.chunks.records, part.record);
    Extent plain = part;
    plain.hash = load<RecordHeader>(record).hash;
    const MutableBytes chunk = scratch_chunk().first(part.length);
    pipeline.decode(*envelope.chunks.records, plain, record, chunk);
    std::memcpy(description.data() + part.offset, chunk.data(), chunk.size());
  });
  if (sha256_of(description) != root.description_sha256)
    throw damage(name, "its manifest or its index has been changed");
  return description;
}

}  // namespace

void commit_envelope(Pipeline& pipeline, const Keyring& keyring, SnapshotSink& stored,
                     RecordSink& sealing, Manifest& manifest, std::span<const Extent> extents,
                     const std::string& binding) {
  std::vector<Extent> inner(extents.begin(), extents.end());
  // In the packs' order, which tells nothing new.
  std::map<std::pair<std::uint32_t, std::uint64_t>, Extent> records;
  for (Extent& extent : inner) {
    if (extent.is_zero()) continue;
    records.emplace(std::pair(extent.record.pack, extent.record.offset), extent);
    extent.record = kAnywhere;
  }
  const std::vector<std::byte> index = serialize_index(inner);
  manifest.sealed.clear();
  manifest.packs = {{"anywhere", kAnywhere.bytes}};
  describe_index(manifest, random_id(), index);
  std::string description = serialize_manifest(manifest);
  Root root{summary_of(manifest), description.size(), description.size() + index.size()};
  root.binding = binding;
  root.description_sha256 = sha256_of(text_bytes(description.append(text_of(index))));

  Manifest envelope{
      .id = manifest.id,
      .kind = manifest.kind,
      .created = manifest.created,
      .writer = manifest.writer,
      .processes = {{.pid = 1}},
      .streams = {{StreamKind::kEncrypted, "records"}, {StreamKind::kEncrypted, "description"}},
      .frozen = manifest.frozen};
  std::vector<Extent> outer;
  for (auto& [place, extent] : records) {
    extent.hash = keyring.name_of(extent.hash);
    append(envelope, outer, kRecordsStream, extent);
  }
  for (std::size_t at = 0; at < description.size(); at += kChunkBytesMax) {
    const Bytes part = text_bytes(std::string_view(description).substr(at, kChunkBytesMax));
    RecordHeader header = as_unplaced(describe_chunk(part));
    const BufferPool::Buffer buffer = pipeline.records().acquire();
    const Bytes record =
        ChunkCodec::local().encode_record(part, true, header, {buffer.get(), kRecordBytesMax});
    append(envelope, outer, kDescriptionStream,
           {.length = header.length,
            .hash = keyring.name_of(header.hash),
            .record = write_now(sealing, record)});
  }
  const std::string sealed =
      Sealer(keyring).seal_text(to_json_value(root).dump(), context_of(summary_of(envelope)));
  envelope.sealed = fmt::format("{:02x}", fmt::join(text_bytes(sealed), ""));
  stored.commit(envelope, outer);
  take_storage_of(envelope, manifest);
}

std::string open_envelope(Pipeline& pipeline, const Keyring& keyring, Snapshot& snapshot,
                          const std::string& name) {
  const std::optional<Root> root = open_root(keyring, summary_of(snapshot.manifest));
  if (!root) throw damage(name, "its manifest has been changed");
  const std::vector<std::byte> description = read_description(pipeline, snapshot, *root, name);
  Manifest manifest = parse_manifest(text_of(Bytes(description).first(root->manifest_bytes)), name);
  std::vector<Extent> extents =
      parse_index(Bytes(description).subspan(root->manifest_bytes), manifest, name);
  std::map<std::pair<Hash, std::uint32_t>, RecordLocation> places;
  for (const Extent& extent : extents_of_stream(snapshot.chunks.extents, kRecordsStream)) {
    if (!extent.is_zero()) places.emplace(std::pair(extent.hash, extent.length), extent.record);
  }
  for (Extent& extent : extents) {
    if (extent.is_zero()) continue;
    const auto place = places.find({keyring.name_of(extent.hash), extent.length});
    if (place == places.end()) throw damage(name, "a record has been dropped");
    extent.record = place->second;
  }
  take_storage_of(snapshot.manifest, manifest);
  snapshot.manifest = std::move(manifest);
  snapshot.chunks.extents = std::move(extents);
  return root->binding;
}

std::optional<Summary> open_summary(const Keyring& keyring, const Summary& stored) {
  std::optional<Root> root = open_root(keyring, stored);
  if (!root) return std::nullopt;
  root->summary.stored_bytes = stored.stored_bytes;
  root->summary.sealed = stored.sealed;
  return root->summary;
}

std::string sealed_message(const std::string& hex) {
  std::string message(hex.size() / 2, '\0');
  std::size_t size = 0;
  const int is_hex = OPENSSL_hexstr2buf_ex(reinterpret_cast<unsigned char*>(message.data()),
                                           message.size(), &size, hex.c_str(), '\0');
  message.resize(is_hex == 1 ? size : 0);
  return message;
}

}  // namespace ckpt
