#include "io/salvage.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>

#include "core/base/log.h"
#include "core/codec/chunk_codec.h"
#include "io/layout.h"

namespace ckpt {
namespace {

// Plain, serial writes: this runs when the fast path has just failed.
class RescueSink final : public RecordSink {
 public:
  explicit RescueSink(std::vector<RescueFile> files) : files_(std::move(files)) {}

  void write(Bytes record, Done done) override {
    std::unique_lock lock(mutex_);
    while (current_ < files_.size() && !append(files_[current_], record)) {
      fd_.reset();
      ++current_;
    }
    const std::exception_ptr failure = current_ < files_.size() ? nullptr : failure_;
    lock.unlock();
    done({.bytes = static_cast<std::uint32_t>(record.size())}, failure);
  }

  bool is_immediate() const override { return true; }

 private:
  bool append(RescueFile& file, Bytes record) {
    if (file.budget < record.size()) return false;
    try {
      if (!fd_) {
        if (file.is_new) make_private_directory(file.path.parent_path());
        fd_ = open_file(file.path, file.is_new ? O_WRONLY | O_CREAT | O_EXCL : O_WRONLY);
        // An earlier try may have ended within a record, whose header still claims its whole size.
        const std::uint64_t size = file_size(fd_.get(), file.path);
        const std::uint64_t start =
            size == 0 ? 0 : round_up(size, kRecordAlignment) + kRecordBytesMax;
        ::lseek(fd_.get(), static_cast<off_t>(start), SEEK_SET);
      }
      write_all(fd_.get(), record, file.path);
    } catch (const Error&) {
      failure_ = std::current_exception();
      return false;
    }
    file.budget -= record.size();
    return true;
  }

  std::mutex mutex_;
  std::vector<RescueFile> files_;
  std::size_t current_ = 0;
  UniqueFd fd_;
  std::exception_ptr failure_ = std::make_exception_ptr(os_error("keep the GPU's state", ENOMEM));
};

class PackScanner {
 public:
  PackScanner(PackIo& io, const OpenRecord& open) : io_(io), open_(open) {}

  void scan(PackFile file) {
    const auto number = static_cast<std::uint32_t>(packs_.size());
    const std::uint64_t size = file_size(file.fd->get(), file.path);
    const int fd = packs_.emplace_back(std::move(file)).fd->get();
    for (std::uint64_t offset = 0; offset + kRecordAlignment <= size;) {
      const auto header = parse_record_header(read({number, kRecordAlignment, offset}));
      if (header && header->record_bytes() <= size - offset) {
        const RecordLocation location{number, header->record_bytes(), offset};
        const bool is_encrypted = header->encoding == Encoding::kEncrypted;
        const auto plain = is_encrypted ? parse_record_header(read_plain(location)) : header;
        if (plain) add(*plain, location);
        offset += header->record_bytes();
        continue;
      }
      // Writes finish in any order, so records may follow a hole.
      offset += kRecordAlignment;
      const off_t data = ::lseek(fd, static_cast<off_t>(offset), SEEK_DATA);
      if (data < 0 && errno == ENXIO) break;
      if (data > 0) offset = round_down(static_cast<std::uint64_t>(data), kRecordAlignment);
    }
  }

  StoredChunks finish() {
    StoredChunks chunks;
    for (Extent duplicate : duplicates_) {
      const std::optional<RecordLocation> original = original_of(duplicate);
      if (!original) continue;
      duplicate.record = *original;
      note_write(duplicate);
    }
    for (const auto& [key, extent] : writes_) chunks.extents.push_back(extent);

    sort_extents(chunks.extents);
    chunks.records = std::make_unique<PackReader>(io_, std::move(packs_));
    return chunks;
  }

 private:
  // Empty if the device cannot read it, which only makes the scan look for another copy.
  MutableBytes read(RecordLocation location) {
    const MutableBytes into = record_.bytes().first(location.bytes);
    try {
      io_.read_now(packs_[location.pack], location.offset, into);

    } catch (const Error& error) {
      log::note(error.what());
      return {};
    }
    return into;
  }

  Bytes read_plain(RecordLocation location) {
    const MutableBytes record = read(location);
    const std::optional<RecordHeader> header = parse_record_header(record);
    if (!header || header->encoding != Encoding::kEncrypted) return record;
    const Path& pack = packs_[location.pack].path;
    try {
      return open_ && open_(record, pack) ? record : Bytes();
    } catch (const Error&) {
      // The parent may have had another key, and then nothing of it was used.
      if (!is_shared_pack_name(pack.filename())) throw;
      return {};
    }
  }

  void add(const RecordHeader& header, RecordLocation location) {
    const Extent extent = extent_of(header, location);
    if (header.payload_bytes > 0) by_hash_[extent.hash].push_back(location);
    // Its records name the streams of the snapshot that wrote it.
    if (is_shared_pack_name(packs_[location.pack].path.filename())) return;
    if (header.encoding == Encoding::kDuplicate) {
      duplicates_.push_back(extent);
      return;
    }
    note_write(extent);
  }

  void note_write(const Extent& extent) {
    const auto [entry, is_new] = writes_.try_emplace({extent.stream, extent.sequence}, extent);
    if (!is_new && !is_intact(entry->second)) entry->second = extent;
  }

  std::optional<RecordLocation> original_of(Extent duplicate) {
    std::vector<RecordLocation>& candidates = by_hash_[duplicate.hash];
    while (candidates.size() > 1) {
      duplicate.record = candidates.back();
      if (is_intact(duplicate)) candidates.front() = candidates.back();
      candidates.resize(candidates.front() == duplicate.record ? 1 : candidates.size() - 1);
    }
    return candidates.empty() ? std::nullopt : std::optional(candidates[0]);
  }

  bool is_intact(const Extent& extent) {
    return extent.is_zero() ||
           ChunkCodec::local().decode_record(read_plain(extent.record), extent.hash,
                                             plain_.bytes().first(extent.length));
  }

  PackIo& io_;
  const OpenRecord& open_;
  std::vector<PackFile> packs_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, Extent> writes_;
  std::map<Hash, std::vector<RecordLocation>> by_hash_;
  std::vector<Extent> duplicates_;
  Mapping record_ = Mapping::anonymous(kRecordBytesMax);
  Mapping plain_ = Mapping::anonymous(kChunkBytesMax);
};

}  // namespace

std::unique_ptr<RecordSink> make_rescue_sink(std::vector<RescueFile> files) {
  return std::make_unique<RescueSink>(std::move(files));
}

StoredChunks scan_packs(PackIo& io, std::vector<PackFile> packs, const OpenRecord& open) {
  PackScanner scanner(io, open);
  for (PackFile& pack : packs) scanner.scan(std::move(pack));
  return scanner.finish();
}

}  // namespace ckpt
