#include "io/directory_repository.h"

#include <unistd.h>

#include "core/base/scope_exit.h"
#include "io/directory_reader.h"
#include "io/directory_removal.h"
#include "io/layout.h"
#include "io/note_file.h"

namespace ckpt {
namespace {

// For a snapshot that no journal names: it cleans up after its writer, and needs no markers, since
// nobody will salvage its packs.
class TidySink final : public SnapshotSink {
 public:
  TidySink(Drafts& drafts, Path directory, std::string id, std::unique_ptr<SnapshotSink> writer)
      : drafts_(drafts),
        directory_(std::move(directory)),
        id_(std::move(id)),
        writer_(std::move(writer)) {}
  ~TidySink() override { drafts_.clean_up(directory_, id_); }

  void write(Bytes record, Done done) override { writer_->write(record, std::move(done)); }
  bool is_immediate() const override { return writer_->is_immediate(); }
  bool wants_markers() const override { return false; }
  std::optional<RecordLocation> reuse(Hash hash, std::uint32_t length) override {
    return writer_->reuse(hash, length);
  }
  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    writer_->commit(manifest, extents);
  }

 private:
  Drafts& drafts_;
  const Path directory_;
  const std::string id_;
  const std::unique_ptr<SnapshotSink> writer_;
};

class DirectoryRepository final : public Repository {
 public:
  DirectoryRepository(LocalStorage& storage, Path directory)
      : storage_(storage), directory_(std::move(directory)) {}

  std::string address_of(const std::string& name) const override { return directory_ / name; }
  std::optional<Path> directory_of(const std::string& name) const override {
    return directory_ / name;
  }

  std::vector<Listing> list(const std::string& prefix) override {
    std::error_code failure;
    const std::vector<std::string> names = list_directory(directory_, failure);
    // A series that cannot be read must not pass for an empty one.
    if (failure && failure.value() != ENOENT && failure.value() != ENOTDIR)
      throw os_error("list " + directory_.string(), failure.value()).as(Outcome::kRefused);
    std::vector<Listing> listed;
    for (const std::string& name : names) {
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
    return LocalStorage::examine(directory_ / name, replace);
  }

  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    const Path directory = directory_ / name;
    const auto begin = [&](const Draft& draft) {
      auto writer = storage_.create(directory, draft.id, options.replace, draft.dependants);
      if (Path(options.parent).is_absolute())
        writer->share_with({options.parent}, true, options.notary, options.checked);
      return writer;
    };
    if (options.draft) return begin(*options.draft);
    const std::string id = random_id();
    ScopeExit tidy([&] { storage_.clean_up(directory, id); });
    auto sink = std::make_unique<TidySink>(storage_, directory, id, begin({id}));
    tidy.dismiss();
    return sink;
  }

  CheckedParts check_parent(Pipeline& pipeline, const std::string& name,
                            const Notary* notary) override {
    return storage_.check_parent(pipeline, directory_ / name, notary);
  }

  void remove(const std::string& name, const std::string& id) override {
    if (!may_be_snapshot(name)) throw nothing_to_remove(directory_ / name);
    remove_snapshot_directory(directory_ / name, id);
  }

  void sweep() override {
    storage_.sweep_beside(directory_ / "any");
    finish_removals_in(directory_);
  }

  std::vector<std::string> folders() override {
    std::vector<std::string> names = list_directory(directory_);
    std::erase_if(names, [this](const std::string& name) {
      const Path path = directory_ / name;
      return !may_be_snapshot(name) || !S_ISDIR(lstat_of(path).st_mode) ||
             ::access(path.c_str(), R_OK | X_OK) != 0 ||
             ::access((path / kManifestName).c_str(), F_OK) == 0;
    });
    return names;
  }

  std::optional<Note> read_note(const std::string& name) override {
    return read_note_file(directory_ / note_file_name(name));
  }

  bool swap_note(const std::string& name, const std::string& version,
                 const std::string& text) override {
    return swap_note_file(directory_ / note_file_name(name), version, text);
  }

 private:
  // A staging directory has a manifest just before its commit, and a link leads to a snapshot that
  // is not this repository's.
  bool may_be_snapshot(const std::string& name) const {
    return !name.empty() && name != "." && name != ".." && name.find('/') == std::string::npos &&
           !is_staging_name(name) && !S_ISLNK(lstat_of(directory_ / name).st_mode);
  }

  LocalStorage& storage_;
  const Path directory_;
};

}  // namespace

std::shared_ptr<Repository> directory_repository(LocalStorage& storage, Path directory) {
  return std::make_shared<DirectoryRepository>(storage, std::move(directory));
}

}  // namespace ckpt
