#include "io/parent_chunks.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/codec/chunk_codec.h"
#include "core/pipeline/pipeline.h"
#include "io/directory_reader.h"
#include "io/layout.h"

namespace ckpt {

namespace {

// Past this many chunks, about 2 TB, further parents are left out.
constexpr std::size_t kEntriesWanted = std::size_t{1} << 20U;

void copy_content(int from, const Path& to) {
  const UniqueFd copy = open_file(to, O_WRONLY | O_CREAT | O_EXCL);
  if (::ioctl(copy.get(), FICLONE, from) == 0) return;
  log::note("the parent's packs can be neither linked nor cloned there, so they are copied");
  for (ssize_t count = 1; count != 0;) {
    count = ::sendfile(copy.get(), from, nullptr, kPackBytesMax);
    if (count < 0 && errno != EINTR) throw os_error("write " + to.string(), errno);
  }
}

}  // namespace

ParentChunks::ParentChunks(PackIo& io, const std::vector<Path>& parents) {
  for (const Path& parent : parents) {
    if (entries_.size() >= kEntriesWanted) break;
    try {
      const Snapshot snapshot = open_directory(io, parent, Trust::kMustBeOurs);
      for (const Extent& extent : snapshot.chunks.extents) {
        if (extent.is_zero()) continue;
        entries_.push_back({extent.hash, extent.length, extent.record});
        entries_.back().record.pack += static_cast<std::uint32_t>(packs_.size());
      }
      for (const PackInfo& pack : snapshot.manifest.packs) packs_.push_back(parent / pack.name);
    } catch (const Error& error) {
      log::note(fmt::format("nothing is reused from {}: {}", parent.string(), error.what()));
    }
  }
  std::stable_sort(entries_.begin(), entries_.end(),
                   [](const Entry& a, const Entry& b) { return a.hash < b.hash; });
  entries_.erase(std::unique(entries_.begin(), entries_.end(),
                             [](const Entry& a, const Entry& b) { return a.hash == b.hash; }),
                 entries_.end());
  by_pack_.resize(packs_.size());
  for (std::size_t i = 0; i < entries_.size(); ++i)
    by_pack_.at(entries_[i].record.pack).push_back(i);
  for (std::vector<std::size_t>& places : by_pack_)
    std::ranges::stable_sort(places, {}, [&](std::size_t i) { return entries_[i].record.offset; });
}

std::string ParentChunks::fingerprint(std::uint32_t pack, const struct stat& status) const {
  std::string facts = fmt::format("{} {} {} {}.{} {}.{}", status.st_dev, status.st_ino,
                                  status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                                  status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
  for (const std::size_t i : by_pack_.at(pack)) {
    const Entry& entry = entries_[i];
    facts += fmt::format(" {} {} {} {}", to_hex(entry.hash), entry.length, entry.record.offset,
                         entry.record.bytes);
  }
  return to_hex(hash_of(text_bytes(facts)));
}

CheckedParts ParentChunks::check(Pipeline& pipeline, PackIo& io, const Notary* notary) const {
  CheckedParts whole;
  for (std::uint32_t pack = 0; pack < packs_.size(); ++pack) {
    if (pipeline.cancellation().is_requested()) break;
    try {
      const PackFile file = PackIo::adopt(packs_[pack], open_own_pack(packs_[pack]));
      // Taken first, so that a write during the reading counts as a change.
      const struct stat status = status_of_pack(file.fd->get(), file.path);
      pipeline.for_each(by_pack_[pack].size(), [&](std::size_t i) {
        const Entry& entry = entries_[by_pack_[pack][i]];
        if (!is_reusable(io, file, entry.record, entry.hash, entry.length, notary))
          throw damage(file.path, "a record fails its check");
      });
      whole.push_back(fingerprint(pack, status));
    } catch (const Error& error) {
      log::detail(error.what());  // the save reads this pack itself, and says what it cannot reuse
    }
  }
  return whole;
}

std::optional<RecordLocation> ParentChunks::find(Hash hash, std::uint32_t length) const {
  const auto entry = std::partition_point(entries_.begin(), entries_.end(),
                                          [&](const Entry& other) { return other.hash < hash; });
  if (entry == entries_.end() || entry->hash != hash || entry->length != length)
    return std::nullopt;
  return entry->record;
}

std::vector<Hash> ParentChunks::hashes() const {
  std::vector<Hash> all;
  all.reserve(entries_.size());
  for (const Entry& entry : entries_) all.push_back(entry.hash);
  return all;
}

bool is_reusable(PackIo& io, const PackFile& pack, RecordLocation location, Hash hash,
                 std::uint32_t length, const Notary* notary) {
  thread_local const Mapping kRecord = Mapping::anonymous(kRecordBytesMax);
  thread_local const Mapping kPlain = Mapping::anonymous(kChunkBytesMax);
  const MutableBytes record = kRecord.bytes().first(location.bytes);
  io.read_now(pack, location.offset, record);
  return notary != nullptr
             ? notary->vouches_for(record, hash, length)
             : ChunkCodec::local().is_intact(record, hash, kPlain.bytes().first(length));
}

struct stat status_of_pack(int fd, const Path& path) {
  struct stat status {};
  if (::fstat(fd, &status) != 0) throw os_error("examine " + path.string(), errno);
  return status;
}

UniqueFd open_own_pack(const Path& path) {
  UniqueFd fd = open_file(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  struct stat status {};
  if (::fstat(fd.get(), &status) != 0 || !S_ISREG(status.st_mode) || !is_ours(status) ||
      static_cast<std::uint64_t>(status.st_size) > kPackBytesMax) {
    throw damage(path, "it was replaced");
  }
  ::fcntl(fd.get(), F_SETFL, 0);
  return fd;
}

PackFile share_pack(const Path& from, const Path& to) {
  ScopeExit discard([&] { ::unlink(to.c_str()); });
  if (::link(from.c_str(), to.c_str()) != 0) copy_content(open_own_pack(from).get(), to);
  PackFile pack = PackIo::adopt(to, open_own_pack(to));
  discard.dismiss();
  return pack;
}

}  // namespace ckpt
