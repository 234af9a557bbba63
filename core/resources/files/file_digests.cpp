#include "core/resources/files/file_digests.h"

#include <algorithm>
#include <thread>

#include "core/base/log.h"
#include "core/os/state_directory.h"
#include "core/resources/files/file_times.h"

namespace ckpt {
namespace {

constexpr std::size_t kEntriesMax = 16384;

Path cache_file() { return host_cache_directory() / "digests-2"; }

struct stat status_of(const FileToRead& file) {
  return stat_of(file.fd.get());
}

}  // namespace

// A file system's clock may tick as seldom as every two seconds, and then has no fractions.
std::uint64_t settled_at(const struct stat& status) {
  return nanoseconds_of(status.st_ctim) +
         (status.st_ctim.tv_nsec == 0 ? 2'000'000'000 : 10'000'000);
}

std::vector<Hash> digests_of(Pipeline& pipeline, const std::vector<FileToRead>& files) {
  std::vector<std::size_t> firsts = {0};
  for (const FileToRead& file : files) {
    const auto bytes = static_cast<std::uint64_t>(status_of(file).st_size);
    firsts.push_back(firsts.back() + round_up(bytes, kChunkBytesMax) / kChunkBytesMax);
  }
  std::vector<Hash> pieces(firsts.back());
  pipeline.for_each(pieces.size(), [&](std::size_t piece) {
    const auto i =
        static_cast<std::size_t>(std::ranges::upper_bound(firsts, piece) - firsts.begin() - 1);
    const MutableBytes buffer = scratch_chunk();
    try {
      const std::uint64_t offset = (piece - firsts[i]) * kChunkBytesMax;
      pieces[piece] =
          hash_of(buffer.first(read_at(files[i].fd.get(), offset, buffer, files[i].path)));
    } catch (const Error& error) {
      log::detail(error.what());
    }
  });
  std::vector<Hash> digests;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const auto own = std::span(pieces).subspan(firsts[i], firsts[i + 1] - firsts[i]);
    const bool is_whole = files[i].fd && std::ranges::count(own, Hash()) == 0;
    digests.push_back(is_whole ? hash_of(std::as_bytes(own)) : Hash());
  }
  return digests;
}

FileIdentity identity_of(const struct stat& status) {
  return {status.st_dev, status.st_ino, static_cast<std::uint64_t>(status.st_size),
          nanoseconds_of(status.st_mtim), nanoseconds_of(status.st_ctim)};
}

// The file is a hash of the rest, and then the entries, oldest first.
std::vector<FileDigests::Entry> FileDigests::load() {
  const std::string text = read_text(cache_file()).value_or("");
  const Bytes bytes = text_bytes(text);
  if (bytes.size() <= sizeof(Hash) ||
      ckpt::load<Hash>(bytes) != hash_of(bytes.subspan(sizeof(Hash))))
    return {};
  std::vector<Entry> entries((bytes.size() - sizeof(Hash)) / sizeof(Entry));
  std::memcpy(entries.data(), &bytes[sizeof(Hash)], entries.size() * sizeof(Entry));
  return entries;
}

void FileDigests::store(const std::vector<Entry>& more) {
  std::vector<Entry> entries = load();
  entries.insert(entries.end(), more.begin(), more.end());
  const Bytes bytes = std::as_bytes(std::span(entries).last(std::min(entries.size(), kEntriesMax)));
  const std::string text = std::string(text_of(bytes_of(hash_of(bytes)))).append(text_of(bytes));
  // If this fails, the next command reads the files again.
  log::if_fails(log::detail, [&] {
    make_private_directory(cache_file().parent_path());
    replace_text(cache_file(), text);
  });
}

FileDigests FileDigests::of_this_host() {
  FileDigests digests;
  for (const Entry& entry : load()) digests.known_[entry.identity] = entry.digest;
  return digests;
}

Hash FileDigests::find(const FileIdentity& identity) const {
  const auto found = known_.find(identity);
  return found != known_.end() ? found->second : Hash();
}

std::vector<Hash> FileDigests::learn(Pipeline& pipeline, const std::vector<FileToRead>& files) {
  constexpr std::uint64_t kWaitMax = 10'000'000;
  std::vector<struct stat> before;
  std::uint64_t wait = 0;
  for (const FileToRead& file : files) {
    before.push_back(status_of(file));
    wait = std::max(wait, minus_or_zero(settled_at(before.back()), wall_time()));
  }
  std::this_thread::sleep_for(std::chrono::nanoseconds(std::min(wait, kWaitMax)));
  const std::uint64_t start = wall_time();
  std::vector<char> times_tell(files.size());
  pipeline.for_each(files.size(), [&](std::size_t i) {
    times_tell[i] = static_cast<char>(make_writes_show(files[i].fd.get()));
  });
  std::vector<Hash> digests = digests_of(pipeline, files);

  std::vector<Entry> learnt;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const FileIdentity identity = identity_of(before[i]);
    if (digests[i] == Hash() || times_tell[i] == 0 || settled_at(before[i]) > start ||
        identity != identity_of(status_of(files[i])))
      continue;
    learnt.push_back({identity, known_[identity] = digests[i]});
  }
  if (!learnt.empty()) store(learnt);
  return digests;
}

}  // namespace ckpt
