#include "transport/s3/bucket_repository.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/store/location.h"
#include "transport/s3/download.h"
#include "transport/s3/upload.h"

namespace ckpt::s3 {
namespace {

// A key that is limited to "team/*" may list "team/", but not "team".
void unless_forbidden(const std::function<void()>& listing) {
  try {
    listing();
  } catch (const Error& error) {
    if (error.id() != ErrorId::kNotPermitted) throw;
  }
}

class BucketRepository final : public Repository {
 public:
  BucketRepository(Pipeline& pipeline, Settings settings, const Bucket::Options& options,
                   std::string folder)
      : settings_(std::move(settings)),
        bucket_(pipeline, settings_, options),
        top_(bucket_, std::move(folder)) {}

  std::string address_of(const std::string& name) const override {
    return bucket_.address_of(top_.key_of(name));
  }

  std::vector<Listing> list(const std::string& prefix) override {
    std::vector<std::string> names = {prefix};
    if (prefix.empty()) {
      names = top_.contents().folders;
    } else {
      unless_forbidden([&] { names = top_.contents(prefix).folders; });
    }
    std::ranges::sort(names);
    std::vector<Listing> listed(names.size());
    bucket_.for_each(names.size(), [&](std::size_t i) { listed[i] = look_at(names[i]); });
    std::erase_if(listed, [](const Listing& one) { return one.name.empty(); });
    return listed;
  }

  std::optional<Summary> look_up(const std::string& name) override {
    Listing found = look_at(name);
    if (found.name.empty() || !found.problem.empty()) return std::nullopt;
    return std::move(found.summary);
  }

  Snapshot open(const std::string& name, Trust /*trust*/) override {
    return open_folder(folder_of(name));
  }

  DestinationFacts examine(const std::string& name, bool replace) override {
    const Folder folder = folder_of(name);
    Folder::Contents contents;
    Page first;
    bucket_.for_each(2, [&](std::size_t i) {
      if (i == 0) contents = folder.contents();
      if (i == 1) unless_forbidden([&] { first = bucket_.list(folder.key(), true); });
    });
    DestinationFacts facts{.free_bytes = kStreamBytesMax};
    const auto refuse = [&](const std::string& problem, const char* remedy) {
      facts.blockers.push_back({0, folder.address() + problem, remedy, ErrorId::kDestinationTaken});
    };
    if (!first.objects.empty() && first.objects[0].key == folder.key()) {
      refuse(" is an object, and not a snapshot", "Choose another destination.");
    } else if (const auto foreign = foreign_entry(folder, contents)) {
      refuse(" is not empty: it holds " + *foreign,
             "Choose a new name. --force replaces only a snapshot.");
    } else if (contents.has_manifest() && !replace) {
      refuse(" already holds a snapshot",
             "Choose another destination, or add --force to replace it.");
    }
    return facts;
  }

  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    const Folder folder = folder_of(name);
    const auto parent =
        parse_location(options.precopy.empty() ? options.parent : address_of(options.precopy));
    if (!parent || parent->kind != Location::Kind::kBucket)
      return start_upload(folder, options, std::nullopt);
    Bucket::Options elsewhere = bucket_.options();
    std::optional<Bucket> other;
    if (std::exchange(elsewhere.name, parent->bucket) != parent->bucket)
      other.emplace(bucket_.pipeline(), settings_, elsewhere);
    return start_upload(folder, options, Folder(other ? *other : bucket_, parent->name));
  }

  void remove(const std::string& name, const std::string& id) override {
    const Folder folder = folder_of(name);
    const std::optional<Folder::Committed> committed = committed_in(folder);
    if (!committed) throw folder.no_snapshot();
    const Manifest& manifest = committed->manifest;
    const Folder::Contents contents = folder.contents();
    if (const auto foreign = contents.foreign_entry()) {
      throw Error(Outcome::kRefused,
                  fmt::format("{} holds {} besides a snapshot", folder.address(), *foreign),
                  "Move that away first.", ErrorId::kBadPath);
    }
    if (manifest.kind == SnapshotKind::kGpuState) {
      throw Error(Outcome::kRefused, folder.address() + " holds the state of a suspended job",
                  "If that job is gone, remove it with another tool.", ErrorId::kInUse);
    }
    if ((!id.empty() && manifest.id != id) ||
        !bucket_.erase(folder.key_of(Folder::kManifest), committed->object.etag)) {
      throw Error(Outcome::kRefused, folder.address() + " has just been replaced",
                  "Run the command again.", ErrorId::kReplaced);
    }
    bucket_.erase_all(contents.keys_of(writing_of(manifest.index.name)));
  }

  void sweep() override {
    std::vector<std::string> keys = {top_.key()};
    for (const std::string& name : top_.contents().folders) keys.push_back(top_.key_of(name));
    // Most need only their listing, and the rest wait for requests of their own.
    std::vector<Folder::Contents> suspects(keys.size());
    bucket_.for_each(keys.size(), [&](std::size_t i) {
      Folder::Contents contents = Folder(bucket_, keys[i]).contents();
      if (contents.may_have_leftovers()) suspects[i] = std::move(contents);
    });
    for (std::size_t i = 0; i < keys.size(); ++i) {
      try {
        Folder(bucket_, keys[i]).sweep(suspects[i]);
      } catch (const Error& error) {
        if (error.outcome() != Outcome::kDamaged) throw;
        log::detail(error.what());  // nothing tells which objects that manifest needs
      }
    }
  }

  std::vector<std::string> folders() override { return top_.contents().folders; }

  std::optional<Note> read_note(const std::string& name) override {
    std::optional<Bucket::Text> object = bucket_.get(top_.key_of(note_file_name(name)));
    if (!object) return std::nullopt;
    return Note{object->bytes.substr(0, kNoteBytesMax), std::move(object->etag)};
  }

  bool swap_note(const std::string& name, const std::string& version,
                 const std::string& text) override {
    const std::string key = top_.key_of(note_file_name(name));
    if (text.empty()) return version.empty() || bucket_.erase(key, version);
    const Headers condition = {version.empty() ? std::pair("if-none-match", std::string("*"))
                                               : std::pair("if-match", version)};
    if (!bucket_.put(key, text_bytes(text), condition)) return false;
    if (!version.empty()) return true;
    // The next try must not find a note, and take the store for one that has passed.
    ScopeExit withdraw([&] { log::if_fails(log::detail, [&] { bucket_.erase(key); }); });
    require_conditional_writes(top_, key, text, true);
    withdraw.dismiss();
    return true;
  }

 private:
  Folder folder_of(const std::string& name) {
    if (name.empty() || name == "." || name == ".." || name.find('/') != std::string::npos) {
      throw Error(Outcome::kRefused, fmt::format("\"{}\" cannot be a snapshot's name", name),
                  "Add a name, as in s3://BUCKET/NAME.", ErrorId::kBadPath);
    }
    return {bucket_, top_.key_of(name)};
  }

  static bool has_data(const Folder::Contents& contents) {
    return std::ranges::any_of(contents.objects, [](const auto& entry) {
      return entry.first.ends_with(".index") && !writing_of(entry.first).empty();
    });
  }

  // Other programs have files called manifest.json too.
  static std::optional<Folder::Committed> committed_in(const Folder& folder) {
    try {
      return folder.committed();
    } catch (const Error& error) {
      if (error.outcome() != Outcome::kDamaged || has_data(folder.contents())) throw;
      return std::nullopt;
    }
  }

  static std::optional<std::string> foreign_entry(const Folder& folder,
                                                  const Folder::Contents& contents) {
    if (contents.has_manifest() && !has_data(contents) && !committed_in(folder))
      return Folder::kManifest;
    return contents.foreign_entry();
  }

  // Without a name if it is no snapshot.
  Listing look_at(const std::string& name) {
    const Folder folder = folder_of(name);
    const auto start = bucket_.get(folder.key_of(Folder::kManifest), kSummaryBytesMax);
    if (!start) return {};
    if (auto summary = parse_summary(start->bytes)) return {name, std::move(*summary)};
    try {
      const std::optional<Folder::Committed> committed = committed_in(folder);
      return committed ? Listing{name, summary_of(committed->manifest)} : Listing();
    } catch (const Error& error) {
      if (error.outcome() != Outcome::kDamaged) throw;
      return {name, {}, error.what()};
    }
  }

  const Settings settings_;
  Bucket bucket_;
  const Folder top_;
};

}  // namespace

std::shared_ptr<Repository> bucket_repository(Pipeline& pipeline, Settings settings,
                                              const Bucket::Options& options, std::string folder) {
  return std::make_shared<BucketRepository>(pipeline, std::move(settings), options,
                                            std::move(folder));
}

}  // namespace ckpt::s3
