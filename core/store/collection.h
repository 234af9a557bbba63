#pragma once

#include "core/store/repository.h"

namespace ckpt {

/// The snapshots that one location stands for: all of a repository's, or those that go by one name
/// in it. A series is those of them that are numbered.
class Collection {
 public:
  /// An empty `name` is for all.
  Collection(std::shared_ptr<Repository> repository, std::string name)
      : repository_(std::move(repository)), name_(std::move(name)) {}

  const std::shared_ptr<Repository>& repository() const { return repository_; }

  /// Oldest first. A series goes by its numbers, since clocks differ and jump.
  std::vector<Listing> list() const;
  /// Those of `listed` that are in the series.
  std::vector<Listing> series_in(std::vector<Listing> listed) const;
  /// The name for the snapshot that follows `listed`. Refuses if the location is a snapshot itself.
  std::string next_name(const std::vector<Listing>& listed) const;

 private:
  std::string member_name(std::uint64_t number) const;
  std::optional<std::uint64_t> number_of(const std::string& name) const;

  std::shared_ptr<Repository> repository_;
  std::string name_;
};

/// The name of the series that a snapshot on a server is in, or else its own.
std::string series_name_of(const std::string& name);

}  // namespace ckpt
