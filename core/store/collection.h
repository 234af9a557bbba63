#pragma once

#include "core/store/snapshot_ref.h"

namespace ckpt {

/// The snapshots that one location stands for: all of a repository's, or those that go by one name
/// in it. A series is those of them that are numbered.
class Collection {
 public:
  /// An empty `name` is for all.
  Collection(std::shared_ptr<Repository> repository, std::string name)
      : repository_(std::move(repository)), name_(std::move(name)) {}

  const std::shared_ptr<Repository>& repository() const { return repository_; }

  const std::string& name() const { return name_; }
  /// As the user would spell it.
  std::string address() const;
  /// The name of the Note that has the series' record.
  std::string record_name() const { return name_.empty() ? "series" : name_ + ".series"; }

  /// Oldest first. A series goes by its numbers, since clocks differ and jump.
  std::vector<Listing> list() const;
  /// Whether it has a member or a record. It reads nothing of other snapshots.
  bool may_be_series() const;
  /// Those of `listed` that are in the series.
  std::vector<Listing> series_in(std::vector<Listing> listed) const;
  /// The name for the snapshot that follows `listed`. Refuses if the location is a snapshot itself.
  std::string next_name(const std::vector<Listing>& listed) const;
  /// The numbers of those of `listed` that are in the series, ascending.
  std::vector<std::uint64_t> numbers_in(const std::vector<Listing>& listed) const;
  SnapshotRef member(std::uint64_t number) const { return {repository_, member_name(number)}; }
  std::string member_name(std::uint64_t number) const;
  /// Nothing unless `name` is that of a member.
  std::optional<std::uint64_t> number_of(const std::string& name) const;

 private:
  std::shared_ptr<Repository> repository_;
  std::string name_;
};

/// The number of the member of a series that is at `address`.
std::uint64_t number_in_series(const std::string& address);

/// The name of the series that a snapshot on a server is in, or else its own.
std::string series_name_of(const std::string& name);

}  // namespace ckpt
