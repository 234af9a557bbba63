#pragma once

#include "core/store/repository.h"

namespace ckpt {

/// Where one snapshot is, or is to be. Its methods are those of the repository, for that name.
struct SnapshotRef {
  std::shared_ptr<Repository> repository;
  std::string name;

  std::string address() const { return repository->address_of(name); }
  std::optional<Path> directory() const { return repository->directory_of(name); }
  std::vector<Listing> listings() const { return repository->listings_of(name); }
  Snapshot open(Trust trust) const { return repository->open(name, trust); }
  DestinationFacts examine(bool replace) const { return repository->examine(name, replace); }
  std::unique_ptr<SnapshotSink> create(const CreateOptions& options) const {
    return repository->create(name, options);
  }
};

/// Commits a copy of `snapshot` to `sink`, record for record.
Copied copy_snapshot(Pipeline& pipeline, Snapshot& snapshot, SnapshotSink& sink);

}  // namespace ckpt
