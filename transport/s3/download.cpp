#include "transport/s3/download.h"

#include "core/format/index.h"
#include "core/store/index_buffer.h"
#include "transport/s3/read_ahead.h"

namespace ckpt::s3 {

Snapshot open_folder(const Folder& folder) {
  Bucket& bucket = folder.bucket();
  std::optional<Folder::Committed> committed;
  Folder::Contents contents;
  bucket.for_each(2, [&](std::size_t i) {
    i == 0 ? void(committed = folder.committed()) : void(contents = folder.contents());
  });
  if (!committed) throw folder.no_snapshot();
  Snapshot snapshot{std::move(committed->manifest), {}};
  const Manifest& manifest = snapshot.manifest;
  // It may have been committed between the two requests.
  if (contents.lack_for(manifest)) contents = folder.contents();
  if (const auto lack = contents.lack_for(manifest)) throw folder.loss(manifest, *lack);

  std::vector<std::byte> index = make_index_buffer(manifest);
  if (index.empty() || !bucket.read(folder.key_of(manifest.index.name), 0, index))
    throw folder.loss(manifest, "its index is missing or cut short");
  snapshot.chunks.extents = parse_index(index, manifest, folder.address());
  snapshot.chunks.records = read_ahead_in(folder, manifest, snapshot.chunks.extents);
  return snapshot;
}

}  // namespace ckpt::s3
