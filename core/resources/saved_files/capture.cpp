#include "core/resources/saved_files/capture.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/resources/files/file_times.h"
#include "core/resources/files/leases.h"

namespace ckpt {
namespace {

// A spool has been given no room for files.
constexpr std::uint64_t kSpooledBytesMax = 64 * kMiB;
constexpr std::size_t kWarningsMax = 50;

bool lies_within_any(std::string_view path, const std::vector<std::string>& tops) {
  return std::ranges::any_of(tops, [&](const std::string& top) { return lies_within(path, top); });
}

// Reads files chunk by chunk on the workers, without harm to a job that holds them.
class Reader {
 public:
  using Take = std::function<void(std::size_t file, Chunk chunk)>;

  Reader(Pipeline& pipeline, const JobResources& job) : pipeline_(pipeline) {
    for (const HeldFile& file : job.files_and_logs) held_[inode_of(file.status)] = &file;
  }

  bool is_stored_to(const FoundFile& file) const {
    const auto held = held_.find(inode_of(file.status));
    return held != held_.end() && held->second->is_stored_to;
  }

  /// `take` gets each chunk without its stream. `prepare` gets each file before it is read.
  void read(std::span<const FoundFile* const> files, const Take& take,
            const std::function<void(std::size_t file, int fd)>& prepare = nullptr) const {
    std::vector<UniqueFd> open;
    std::vector<std::tuple<std::size_t, std::uint64_t, FileRange>> parts;
    for (std::size_t i = 0; i < files.size(); ++i) {
      const FoundFile& file = *files[i];
      const auto held = held_.find(inode_of(file.status));
      // Then ckpt borrows the job's descriptor, and must not move its position.
      const bool is_leased = held != held_.end() && held->second->lease;
      if (!is_leased && leases_.would_break(file.status, false)) {
        throw Error(Outcome::kUndone, "another process has a lease on " + file.path,
                    "End that process, or leave the file out.", ErrorId::kFileInUse);
      }
      const int fd = open.emplace_back(is_leased ? held->second->open() : open_found(file)).get();
      if (prepare) prepare(i, fd);
      std::uint64_t sequence = 0;
      for (const FileRange& range : ranges_of(fd, file.status.st_size, !is_leased))
        parts.emplace_back(i, sequence++, range);
    }
    pipeline_.for_each(parts.size(), [&](std::size_t part) {
      const auto& [i, sequence, range] = parts[part];
      const MutableBytes bytes = scratch_chunk().first(range.length);
      if (read_at(open[i].get(), range.offset, bytes, files[i]->path) < bytes.size()) {
        throw Error(Outcome::kUndone, files[i]->path + " shrank while it was being saved",
                    "Stop the program outside the job that writes to it.", ErrorId::kJobChanged);
      }
      take(i, {0, range.offset, sequence, bytes});
    });
  }

 private:
  Pipeline& pipeline_;
  std::map<Inode, const HeldFile*> held_;
  const Leases leases_;
};

void warn_of_others(const JobResources& job, const std::vector<std::string>& paths,
                    Blockers& blockers) {
  std::set<std::string> outputs;
  for (const Attachment& attachment : job.attachments) {
    if (is_output(attachment.fd)) outputs.insert(attachment.id);
  }
  std::size_t count = 0;
  for (const HeldFile& file : job.files_and_logs) {
    if (!file.is_written || file.is_shared_memory() || outputs.contains(file.target) ||
        lies_within_any(file.path, paths))
      continue;
    const bool is_last = ++count > kWarningsMax;
    blockers.add({file.pid,
                  fmt::format("the job writes to {}{}, which the snapshot does not hold", file.path,
                              is_last ? " and perhaps more files" : ""),
                  "To be able to go back to it as it is now, add --files.", ErrorId::kFileNotSaved,
                  Blocker::Weight::kWarns});
    if (is_last) return;
  }
}

// A closed directory may be all that guards the files in it.
void note_directories_above(const std::vector<std::string>& paths, Manifest& manifest) {
  for (const Path path : paths) {
    for (Path above = path.parent_path(); above.has_filename(); above = above.parent_path()) {
      if (const UniqueFd fd = try_open_without_links(above, O_RDONLY | O_DIRECTORY))
        note_directory(manifest, above, fd.get());
    }
  }
}

}  // namespace

FileCapture::FileCapture(const CaptureScope& scope, const std::vector<Path>& paths, Filter takes)
    : pipeline_(scope.pipeline), destination_(scope.destination), takes_(std::move(takes)) {
  if (paths.size() > kSavedPathsMax) {
    throw Error(Outcome::kRefused,
                fmt::format("--files was given more than {} times", kSavedPathsMax),
                "Name their directories.", ErrorId::kTooBig);
  }
  for (const Path& path : std::set(paths.begin(), paths.end())) {
    if (!lies_within_any(path.native(), paths_)) paths_.push_back(path);
  }
}

std::vector<FoundFile> FileCapture::find() const {
  std::vector<FoundFile> found;
  for (const std::string& top : paths_) {
    walk_tree(top, [&](const FoundFile& file) {
      pipeline_.cancellation().throw_if_requested();
      if (takes_ && !takes_(file)) return false;
      if (found.size() == kSavedFilesMax) {
        throw Error(Outcome::kRefused,
                    fmt::format("there are more than {} files to save, counting those in {}",
                                kSavedFilesMax, top),
                    "Name only the directories that the job writes to. In a container, put the "
                    "rest in its image or a volume.",
                    ErrorId::kTooBig);
      }
      found.push_back(file);
      return true;
    });
  }
  return found;
}

void FileCapture::check(const JobResources& job, Blockers& blockers) {
  warn_of_others(job, paths_, blockers);
  if (job.is_container && !paths_.empty()) {
    blockers.add({0, "--files does not apply to a container",
                  "Leave it out: what it wrote to its root and to /dev/shm is saved anyway.",
                  ErrorId::kBadPath});
  }
  bool can_walk = true;
  for (const std::string& path : paths_) {
    const auto refuse = [&](const std::string& problem, const char* remedy) {
      blockers.add({0, fmt::format("--files {} {}", path, problem), remedy, ErrorId::kBadPath});
      can_walk = false;
    };
    struct stat status {};
    if (::lstat(path.c_str(), &status) != 0) {
      refuse("cannot be found: " + std::generic_category().message(errno), "Check the path.");
    } else if (path == "/" ||
               (lies_within_any(path, {"/proc", "/sys", "/dev"}) && !is_in_shared_memory(path)) ||
               !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode))) {
      refuse("is not an ordinary file or directory", "Name those that the job writes to.");
    } else if (destination_ && lies_within(destination_->native(), path)) {
      refuse("would hold the snapshot itself", "Save to a place outside it.");
    }
  }
  if (can_walk) check_tree(blockers);
}

void FileCapture::check_tree(Blockers& blockers) const {
  blockers.attempt([&] { find(); });
}

void FileCapture::prepare(const JobResources& job, ChunkStore& store) {
  if (paths_.empty()) return;
  const Reader reader(pipeline_, job);
  const std::uint64_t start = wall_time();
  const std::vector<FoundFile> found = find();
  std::vector<const FoundFile*> waiting;
  std::set<Inode> seen;
  for (const FoundFile& file : found) {
    if (S_ISREG(file.status.st_mode) && settled_at(file.status) <= start &&
        !reader.is_stored_to(file) && seen.insert(inode_of(file.status)).second)
      waiting.push_back(&file);
  }
  // A file that changes from now on gets another identity, so its entry is never used. One whose
  // times would not tell gets none. The pause reads it again, and stores only what has changed.
  const auto try_to_read = [&](std::span<const FoundFile* const> files) {
    std::vector<std::vector<RecordHeader>> headers(files.size());
    std::vector<bool> times_tell(files.size());
    std::mutex mutex;
    const auto take = [&](std::size_t i, const Chunk& chunk) {
      RecordHeader header = store.store_ahead(chunk.bytes);
      store.throw_if_failed();
      header.offset = chunk.offset;
      header.sequence = chunk.sequence;
      const std::lock_guard lock(mutex);
      headers[i].push_back(header);
    };
    try {
      reader.read(files, take,
                  [&](std::size_t i, int fd) { times_tell[i] = make_writes_show(fd); });
    } catch (const Error& error) {
      if (error.id() != ErrorId::kJobChanged) throw;
      return false;
    }
    for (std::size_t i = 0; i < files.size(); ++i) {
      if (times_tell[i]) stored_[identity_of(files[i]->status)] = std::move(headers[i]);
    }
    return true;
  };
  for (const auto batch : batches_of(waiting, kFilesPerBatch)) {
    if (try_to_read(batch)) continue;
    for (const FoundFile* file : batch) try_to_read({&file, 1});
  }
  store.drain();
}

void FileCapture::capture(const JobResources& job, ChunkStore& store, ChunkStore& spool,
                          Manifest& manifest) {
  if (paths_.empty()) return;
  const Reader reader(pipeline_, job);
  std::vector<FoundFile> found = find();
  manifest.saved_paths = paths_;
  if (!job.is_container) note_directories_above(paths_, manifest);
  AttributeSets attribute_sets(manifest);
  std::map<Inode, std::uint32_t> streams;
  std::vector<const FoundFile*> changed;
  for (FoundFile& file : found) {
    const struct stat& status = file.status;
    const auto ahead = stored_.find(identity_of(status));
    const bool times_tell = ahead != stored_.end();
    // Each container gets labels of its own.
    if (job.is_container) std::erase_if(file.attributes, is_security_label);
    SavedFile& saved = manifest.saved_files.emplace_back(SavedFile{
        file.path, status.st_mode, status.st_uid, status.st_gid, nanoseconds_of(status.st_atim),
        nanoseconds_of(status.st_mtim), times_tell ? nanoseconds_of(status.st_ctim) : 0,
        status.st_ino, 0, file.target, times_tell, attribute_sets.number_of(file.attributes)});
    if (!S_ISREG(status.st_mode)) continue;
    const auto [entry, is_new] = streams.emplace(inode_of(status), manifest.streams.size());
    saved.stream = entry->second;
    if (!is_new) continue;
    manifest.streams.push_back(
        {StreamKind::kSavedFile, "", 0, static_cast<std::uint64_t>(status.st_size)});
    if (!times_tell) {
      changed.push_back(&file);
      continue;
    }
    for (RecordHeader header : ahead->second) {
      header.stream = saved.stream;
      store.refer(header);
    }
  }

  log::detail(fmt::format("{} of {} files are read in the pause", changed.size(), streams.size()));
  std::atomic<std::uint64_t> taken = 0;
  for (const auto batch : batches_of(changed, kFilesPerBatch)) {
    reader.read(batch, [&](std::size_t i, Chunk chunk) {
      chunk.stream = streams.at(inode_of(batch[i]->status));
      ((taken += chunk.bytes.size()) <= kSpooledBytesMax ? spool : store).store(chunk);
    });
  }
}

}  // namespace ckpt
