#include "core/store/ledger.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/base/wait.h"

namespace ckpt {
namespace {

constexpr Duration kLeaseLookInterval(250);
// The last write of one that has just died may still be on its way, and is no sign of life.
constexpr int kLooksForLateWrites = 3;

}  // namespace

Writer Writer::here(Duration term, bool overrides) {
  return {random_id(), Claim::ours({}, {}), term, overrides};
}

StoredRecord read_record(const Collection& series) {
  std::optional<Note> note = series.repository()->read_note(series.record_name());
  if (!note) return {};
  std::optional<SeriesRecord> record = SeriesRecord::parse(note->text);
  if (!record) {
    note->doubt = Error(
        Outcome::kDamaged, fmt::format("the record of the series {} is damaged", series.address()),
        fmt::format("Remove {}. The series then goes on from its newest snapshot.",
                    series.repository()->address_of(note_file_name(series.record_name()))),
        ErrorId::kDamaged);
  }
  return {record.value_or(SeriesRecord()), std::move(note->version), std::move(note->doubt)};
}

StoredRecord Ledger::read() const {
  StoredRecord stored = read_record(series_);
  if (stored.doubt && !writer_.overrides) throw Error(*stored.doubt);
  const SeriesRecord& record = stored.record;
  // Our change would vouch for all that it says.
  if (stored.doubt) stored.record = {record.revision, record.lease, record.writer};
  const bool is_anothers =
      !record.writer.empty() && record.writer != writer_.id && !is_ours(record);
  if (is_anothers &&
      (writer_.has_begun || (writer_.predecessor && record.writer != *writer_.predecessor))) {
    const bool is_same_job = writer_.job && record.job && record.job->text() == writer_.job->text();
    throw Error(is_same_job ? Outcome::kUndone : Outcome::kRefused,
                fmt::format("another command has taken over the series {}{}", series_.address(),
                            record.job ? ", on " + record.job->host_name() : ""),
                "This one had been silent for longer than its lease. Leave the series to the "
                "other, and raise --lease if such silences are usual.",
                ErrorId::kLeaseLost);
  }
  return stored;
}

bool Ledger::is_ours(const SeriesRecord& record) const {
  return record.lease && record.lease->holder == writer_.id;
}

Error Ledger::held_by(const Lease& lease) const {
  return Error({{0,
                 fmt::format("the series {} is being written by {}", series_.address(),
                             lease.process.describe()),
                 "End that command first, or choose another location.", ErrorId::kInUse}});
}

bool Ledger::write(StoredRecord& stored, const Change& change) const {
  SeriesRecord& record = stored.record;
  ++record.revision;
  // Its first save may have failed to note that.
  if (writer_.has_begun && !record.writer.empty() && record.writer != writer_.id) {
    record.writer = writer_.id;
    record.is_finished = false;
  }
  if (change) change(record);
  if (is_ours(record)) record.lease->invitation = writer_.invitation;
  if (record.writer == writer_.id) {
    if (writer_.job) record.job = writer_.job;
    for (const std::uint64_t snapshot : writer_.pins) record.pin(snapshot);
  }
  Repository& repository = *series_.repository();
  const std::string name = series_.record_name();
  const std::string text = record.lease || !record.writer.empty() ? record.text() : "";
  // A request whose answer was lost is repeated, and then fails on its own effect.
  return repository.swap_note(name, stored.version, text) ||
         repository.read_note(name).value_or(Note()).text == text;
}

SeriesRecord Ledger::take(const Change& change) const {
  int looks = 0;  // at another's lease
  std::string last_version;
  Clock::time_point silent_since;
  for (;; cancellation_.throw_if_requested()) {
    const Clock::time_point asked_at = Clock::now();
    StoredRecord stored = read();
    std::optional<Lease>& lease = stored.record.lease;
    if (lease && !is_ours(stored.record) && !lease->process.is_known_dead()) {
      if (++looks == 1) {
        log::note(fmt::format("{} has the lease of {}; waiting up to {:g} s to see if it lives",
                              lease->process.describe(), series_.address(),
                              std::chrono::duration<double>(lease->term).count()));
      }
      if (looks == 1 || stored.version != last_version) {
        if (looks > kLooksForLateWrites && !lease->is_ending) throw held_by(*lease);
        last_version = stored.version;
        silent_since = Clock::now();
      }
      if (asked_at - silent_since < std::min(lease->term, kLeaseTermMax)) {
        std::this_thread::sleep_for(kLeaseLookInterval);
        continue;
      }
    }
    if (!is_ours(stored.record)) lease = Lease{writer_.id, writer_.process, writer_.term};
    if (write(stored, change)) return stored.record;
  }
}

void Ledger::renew() const {
  for (;; cancellation_.throw_if_requested()) {
    StoredRecord stored = read();
    std::optional<Lease>& lease = stored.record.lease;
    if (stored.record.writer == writer_.id && (!lease || lease->process.is_known_dead()))
      lease = Lease{writer_.id, writer_.process, writer_.term};
    if (!is_ours(stored.record) || write(stored, nullptr)) return;
  }
}

void Ledger::confirm() const {
  const SeriesRecord record = read().record;
  if (is_ours(record)) return;
  throw Error(Outcome::kUndone, fmt::format("the lease of {} ran out", series_.address()),
              "Raise --lease if the store or this host is often silent for that long.",
              ErrorId::kInUse);
}

void Ledger::release(const Change& change) const {
  const auto give_up = [&](SeriesRecord& record) {
    if (change) change(record);
    record.lease.reset();
  };
  for (StoredRecord stored = read(); is_ours(stored.record) && !write(stored, give_up);
       stored = read())
    cancellation_.throw_if_requested();
}

}  // namespace ckpt
