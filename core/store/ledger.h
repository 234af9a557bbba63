#pragma once

#include "core/base/cancellation.h"
#include "core/store/collection.h"
#include "core/store/series_record.h"

namespace ckpt {

inline constexpr Duration kUsualLeaseTerm = std::chrono::seconds(20);
inline constexpr Duration kLeaseTermMin = std::chrono::seconds(1);
inline constexpr Duration kLeaseTermMax = std::chrono::hours(1);

/// One command that writes a series. Its requests may run in many processes, and each carries this.
struct Writer {
  /// A new one, which lives as long as this process.
  static Writer here(Duration term, bool overrides);

  std::string id;
  Claim process;
  Duration term{0};
  /// The user has asked to go on in spite of another job, or of a record that cannot be trusted.
  /// It never overrides a lease.
  bool overrides = false;
  bool has_begun = false;  ///< The record names it as the writer, unless another has come since.
  /// Whom the record named when this writer chose how the job is to go on.
  std::optional<std::string> predecessor;

  // What each of its changes also notes:
  std::optional<Claim> job;
  std::vector<std::uint64_t> pins;
  std::optional<Invitation> invitation;
};

/// A series' record, as a look at it finds it.
struct StoredRecord {
  SeriesRecord record;
  std::string version;         ///< Empty if there is none.
  std::optional<Error> doubt;  ///< Why no writer may go by it.
};

StoredRecord read_record(const Collection& series);

/// For an error with kLeaseLost: the new writer saves the same processes as the ousted one.
inline bool is_same_job_taken_over(const Error& error) {
  return error.outcome() == Outcome::kUndone;
}

/// A writer's access to the record of its series. Every change is a compare-and-swap, so any number
/// of processes on any hosts may make them at once. Each method throws kLeaseLost if another
/// writer has begun since this one did, or since it saw its predecessor.
class Ledger {
 public:
  using Change = std::function<void(SeriesRecord&)>;

  /// Keeps the references.
  Ledger(const Collection& series, const Writer& writer, Cancellation cancellation)
      : series_(series), writer_(writer), cancellation_(cancellation) {}

  /// Takes or renews the lease, and makes `change` with that. Waits until another holder shows
  /// whether it lives, for that one's term at most, and refuses with kInUse if it does.
  SeriesRecord take(const Change& change = nullptr) const;
  /// Also takes the lease back from a rival that has given it up without beginning. Otherwise it
  /// does nothing unless the writer has the lease.
  void renew() const;
  /// Throws unless the writer has the lease. Writes nothing.
  void confirm() const;
  /// Makes `change` and gives the lease up, if the writer has it. A record that names no writer
  /// then says nothing, and is removed.
  void release(const Change& change = nullptr) const;

 private:
  StoredRecord read() const;
  bool is_ours(const SeriesRecord& record) const;
  Error held_by(const Lease& lease) const;
  /// False if `stored` is out of date.
  bool write(StoredRecord& stored, const Change& change) const;

  const Collection& series_;
  const Writer& writer_;
  const Cancellation cancellation_;
};

}  // namespace ckpt
