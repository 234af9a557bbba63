#include "io/directory_repository.h"

#include <unistd.h>

#include "io/directory_reader.h"
#include "io/directory_removal.h"
#include "io/layout.h"

namespace ckpt {
namespace {

// Cleans up after its writer, which by itself deletes nothing.
class DirectorySink final : public SnapshotSink {
 public:
  DirectorySink(Storage& storage, Path location, bool replace)
      : storage_(storage), location_(std::move(location)) {
    try {
      writer_ = storage.create(location_, id_, replace, {});
    } catch (...) {
      storage_.clean_up(location_, id_);
      throw;
    }
  }
  ~DirectorySink() override { storage_.clean_up(location_, id_); }

  void write(Bytes record, Done done) override { writer_->write(record, std::move(done)); }
  bool is_immediate() const override { return writer_->is_immediate(); }
  bool wants_markers() const override { return false; }
  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    writer_->commit(manifest, extents);
  }

 private:
  Storage& storage_;
  const Path location_;
  const std::string id_ = random_id();
  std::unique_ptr<SnapshotWriter> writer_;
};

class DirectoryRepository final : public Repository {
 public:
  DirectoryRepository(Storage& storage, Path directory)
      : storage_(storage), directory_(std::move(directory)) {}

  std::string address_of(const std::string& name) const override { return directory_ / name; }
  std::optional<Path> directory_of(const std::string& name) const override {
    return directory_ / name;
  }

  std::vector<Listing> list(const std::string& prefix) override {
    if (::access(directory_.c_str(), R_OK) != 0 && errno != ENOENT)
      throw os_error("list " + directory_.string(), errno).as(Outcome::kRefused);
    std::vector<Listing> listed;
    for (const std::string& name : list_directory(directory_)) {
      if (!name.starts_with(prefix) || !may_be_snapshot(name)) continue;
      try {
        if (auto summary = read_summary(directory_ / name))
          listed.push_back({name, std::move(*summary)});
      } catch (const Error& error) {
        listed.push_back({name, {}, error.what()});
      }
    }
    return listed;
  }

  Snapshot open(const std::string& name, Trust trust) override {
    return storage_.open(directory_ / name, trust);
  }

  DestinationFacts examine(const std::string& name, bool replace) override {
    return storage_.examine(directory_ / name, replace);
  }

  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    return std::make_unique<DirectorySink>(storage_, directory_ / name, options.replace);
  }

  void remove(const std::string& name, const std::string& id) override {
    if (!may_be_snapshot(name)) throw nothing_to_remove(directory_ / name);
    remove_snapshot_directory(directory_ / name, id);
  }

  void sweep() override {
    storage_.sweep_beside(directory_ / "any");
    finish_removals_in(directory_);
  }

 private:
  // A staging directory has a manifest just before its commit, and a link leads to a snapshot that
  // is not this repository's.
  bool may_be_snapshot(const std::string& name) const {
    std::error_code missing;
    return !name.empty() && name != "." && name != ".." && name.find('/') == std::string::npos &&
           !is_staging_name(name) && !std::filesystem::is_symlink(directory_ / name, missing);
  }

  Storage& storage_;
  const Path directory_;
};

}  // namespace

std::shared_ptr<Repository> directory_repository(Storage& storage, Path directory) {
  return std::make_shared<DirectoryRepository>(storage, std::move(directory));
}

}  // namespace ckpt
