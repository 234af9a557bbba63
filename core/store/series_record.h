#pragma once

#include "core/base/units.h"
#include "core/store/claim.h"

// What a series knows beyond its snapshots. docs/format.md says where that is kept, and
// series_record.cpp gives each member its name there.
namespace ckpt {

/// Tells the other nodes of a job where its node 0 waits for them.
struct Invitation {
  std::string address;
  std::uint16_t port = 0;
  std::string secret;  ///< New at each start. Only those who can read the series know it.
};

/// See json_fields.h.
template <typename Visit>
void fields(Invitation& invitation, Visit visit) {
  visit("address", invitation.address);
  visit("port", invitation.port);
  visit("secret", invitation.secret);
}

/// The right to write a series. Its holder changes the record several times in each term, so a
/// rival that sees no change for a whole term knows it to be dead, whatever the clocks say.
struct Lease {
  std::string holder;  ///< The ID of a Writer.
  Claim process;
  Duration term{0};
  bool is_ending = false;  ///< The holder is taking its last snapshot, and is worth waiting for.
  std::optional<Invitation> invitation;
};

struct Crashes {
  std::uint64_t snapshot = 0;
  unsigned count = 0;
};

/// Snapshots go by their numbers here. A series without a record is like one with a blank record.
struct SeriesRecord {
  /// A job that has crashed so often from one snapshot is continued from another.
  static constexpr unsigned kCrashesMax = 2;

  /// Nothing if `text` is malformed.
  static std::optional<SeriesRecord> parse(std::string_view text);
  std::string text() const;

  unsigned crashes_from(std::uint64_t snapshot) const;
  void add_crashes(std::uint64_t snapshot, unsigned count);
  /// Of many deaths, the first may be the one that spoilt the job, and so may the latest. Only the
  /// pins of those two stay.
  void pin(std::uint64_t snapshot);
  /// Forgets the job, and leaves the snapshots from `next` on to another.
  void start_anew(std::uint64_t next);
  /// Drops what is said of any but `snapshots`, since their numbers may be used again.
  void keep_only(const std::vector<std::uint64_t>& snapshots);
  /// Those of `snapshots`, which ascend, that the job may be continued from, the best first.
  std::vector<std::uint64_t> candidates_among(std::vector<std::uint64_t> snapshots) const;

  std::uint64_t revision = 0;
  std::optional<Lease> lease;
  std::string writer;        ///< The last to have run or saved the job. No earlier one may go on.
  std::optional<Claim> job;  ///< The job's top process under that writer.
  std::string command;       ///< See digest_of_command(). Empty unless ckpt started the job.
  std::uint64_t first = 0;   ///< Those before it are of a job that the user has given up.
  bool is_finished = false;
  std::vector<Crashes> crashes;
  std::vector<std::uint64_t> pinned;  ///< Each is the last from before a process of the job died.
};

/// Tells one command line from another. It is too short to confirm a guess at a secret in it.
std::string digest_of_command(const std::vector<std::string>& command);

}  // namespace ckpt
