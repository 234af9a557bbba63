#include "core/store/series_record.h"

#include <algorithm>

#include "core/format/json_fields.h"

namespace ckpt {

template <typename Visit>
void fields(Lease& lease, Visit visit) {
  visit("holder", lease.holder);
  visit("process", lease.process);
  visit("term_ms", lease.term);
  visit("ending", lease.is_ending);
  visit("invitation", Optional(lease.invitation));
}

template <typename Visit>
void fields(Crashes& crashes, Visit visit) {
  visit("snapshot", crashes.snapshot);
  visit("count", crashes.count);
}

template <typename Visit>
void fields(SeriesRecord& record, Visit visit) {
  visit("revision", record.revision);
  visit("lease", record.lease);
  visit("writer", record.writer);
  visit("job", record.job);
  visit("command", record.command);
  visit("first", record.first);
  visit("finished", record.is_finished);
  visit("crashes", record.crashes);
  visit("pinned", record.pinned);
}

std::optional<SeriesRecord> SeriesRecord::parse(std::string_view text) {
  return has_modest_shape(text) ? try_parse_as<SeriesRecord>(text) : std::nullopt;
}

std::string SeriesRecord::text() const { return to_json_value(*this).dump(); }

unsigned SeriesRecord::crashes_from(std::uint64_t snapshot) const {
  const auto found = std::ranges::find(crashes, snapshot, &Crashes::snapshot);
  return found == crashes.end() ? 0 : found->count;
}

void SeriesRecord::add_crashes(std::uint64_t snapshot, unsigned count) {
  count += crashes_from(snapshot);
  std::erase_if(crashes, [&](const Crashes& one) { return one.snapshot == snapshot; });
  crashes.push_back({snapshot, count});
}

void SeriesRecord::pin(std::uint64_t snapshot) {
  pinned.push_back(snapshot);
  const auto [oldest, newest] = std::ranges::minmax(pinned);
  pinned = {oldest};
  if (newest != oldest) pinned.push_back(newest);
}

void SeriesRecord::start_anew(std::uint64_t next) {
  *this = {.revision = revision, .lease = lease, .first = next};
}

void SeriesRecord::keep_only(const std::vector<std::uint64_t>& snapshots) {
  const auto is_gone = [&](std::uint64_t one) { return std::ranges::count(snapshots, one) == 0; };
  std::erase_if(pinned, is_gone);
  std::erase_if(crashes, [&](const Crashes& one) { return is_gone(one.snapshot); });
  first = std::min(first, snapshots.empty() ? 0 : std::ranges::max(snapshots) + 1);
}

std::vector<std::uint64_t> SeriesRecord::candidates_among(
    std::vector<std::uint64_t> snapshots) const {
  std::erase_if(snapshots, [this](std::uint64_t one) { return one < first; });
  std::ranges::reverse(snapshots);
  // Where the job has crashed from all of them, the cause may lie elsewhere, so they take turns.
  std::ranges::stable_sort(snapshots, {}, [this](std::uint64_t one) {
    return crashes_from(one) < kCrashesMax ? 0 : crashes_from(one);
  });
  return snapshots;
}

std::string digest_of_command(const std::vector<std::string>& command) {
  std::string words;
  for (const std::string& word : command) words += word + '\0';
  return to_hex(hash_of(text_bytes(words))).substr(0, 8);
}

}  // namespace ckpt
