#include "core/format/index.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/base/units.h"

namespace ckpt {
namespace {

struct IndexHeader {
  std::uint32_t magic = 0x31494b43;  // "CKI1"
  std::uint32_t entry_bytes = sizeof(Extent);
  std::uint64_t entries = 0;

  bool operator==(const IndexHeader&) const = default;
};
static_assert(sizeof(IndexHeader) == kIndexHeaderBytes);

bool lies_in_stream(const Extent& extent, const Manifest& manifest) {
  if (extent.stream >= manifest.streams.size()) return false;
  const std::uint64_t size = manifest.streams[extent.stream].bytes;
  return extent.length > 0 && extent.length <= kChunkBytesMax && extent.offset < size &&
         extent.length <= size - extent.offset;
}

bool follows(const Extent& extent, const Extent* previous) {
  if (previous != nullptr && previous->stream == extent.stream) {
    return extent.sequence == previous->sequence + 1;
  }
  return extent.sequence == 0 && (previous == nullptr || previous->stream < extent.stream);
}

// Only a shared file may be mostly holes. Whoever reads another stream goes through all of it.
void check_streams_are_filled(const std::vector<Extent>& extents, const Manifest& manifest,
                              const std::string& name) {
  constexpr std::uint64_t kHolesMax = 256 * kGiB;
  std::vector<std::uint64_t> filled(manifest.streams.size());
  for (const Extent& extent : extents) filled[extent.stream] += extent.length;
  for (std::size_t i = 0; i < filled.size(); ++i) {
    const StreamInfo& stream = manifest.streams[i];
    const bool is_file =
        stream.kind == StreamKind::kSharedFile || stream.kind == StreamKind::kSavedFile;
    if (is_file || stream.bytes <= filled[i] + kHolesMax) continue;
    throw damage(name,
                 fmt::format("it has {} of the stream {}, which claims {}", format_size(filled[i]),
                             stream.name.substr(0, 255), format_size(stream.bytes)));
  }
}

}  // namespace

bool lies_in_pack(const RecordLocation& record, const Manifest& manifest) {
  if (record.pack >= manifest.packs.size()) return false;
  const std::uint64_t size = manifest.packs[record.pack].bytes;
  return record.bytes <= kRecordBytesMax && record.bytes % kRecordAlignment == 0 &&
         record.offset % kRecordAlignment == 0 && record.offset < size &&
         record.bytes <= size - record.offset;
}

void describe_index(Manifest& manifest, const std::string& id, Bytes index) {
  manifest.format = kFormatVersion;
  if (manifest.id.empty()) manifest.id = id;
  manifest.index = {id + ".index", index.size()};
  manifest.index_hash = hash_of(index);
}

std::vector<std::byte> serialize_index(std::span<const Extent> extents) {
  std::vector<std::byte> file(kIndexHeaderBytes + extents.size_bytes());
  store(file, IndexHeader{.entries = extents.size()});
  const Bytes entries = std::as_bytes(extents);
  std::copy(entries.begin(), entries.end(), file.begin() + kIndexHeaderBytes);
  return file;
}

std::vector<Extent> parse_index(Bytes file, const Manifest& manifest, const std::string& name) {
  if (hash_of(file) != manifest.index_hash) throw damage(name, "its checksum does not match");
  const std::size_t count = minus_or_zero(file.size(), kIndexHeaderBytes) / sizeof(Extent);
  if (file.size() != kIndexHeaderBytes + count * sizeof(Extent) || count > kExtentsMax ||
      load<IndexHeader>(file) != IndexHeader{.entries = count}) {
    throw damage(name, "it is not an index");
  }
  std::vector<Extent> extents;
  extents.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto extent = load<Extent>(file.subspan(kIndexHeaderBytes + i * sizeof(Extent)));
    if (!lies_in_stream(extent, manifest) ||
        !follows(extent, extents.empty() ? nullptr : &extents.back()) ||
        (!extent.is_zero() && !lies_in_pack(extent.record, manifest))) {
      throw damage(name, fmt::format("entry {} is out of range or out of order", i));
    }
    extents.push_back(extent);
  }
  check_streams_are_filled(extents, manifest, name);
  return extents;
}

}  // namespace ckpt
