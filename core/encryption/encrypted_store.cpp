#include "core/encryption/encrypted_store.h"

namespace ckpt {
namespace {

// /proc/swaps has a heading, and then a line for each area.
bool can_swap() { return split(read_text("/proc/swaps").value_or(""), "\n").size() > 1; }

class EncryptedRepository final : public Repository {
 public:
  EncryptedRepository(const Encryption& encryption, std::shared_ptr<Repository> stored)
      : encryption_(encryption), stored_(std::move(stored)) {}

  std::string address_of(const std::string& name) const override {
    return stored_->address_of(name);
  }
  std::optional<Path> directory_of(const std::string& name) const override {
    return stored_->directory_of(name);
  }
  std::vector<Listing> list(const std::string& prefix) override {
    std::vector<Listing> listed = stored_->list(prefix);
    for (Listing& one : listed) {
      std::optional<Summary> opened = encryption_.open(one.summary);
      one.hides_labels = !opened;
      if (opened) one.summary = std::move(*opened);
    }
    return listed;
  }
  Snapshot open(const std::string& name, Trust trust) override {
    return encryption_.open(stored_->open(name, trust), address_of(name), trust);
  }
  // The envelope that vouches for the records comes last, so with a key none may be passed on
  // before the whole snapshot has been opened.
  std::optional<Copied> relay_to(SnapshotSink& sink) override {
    return encryption_.has_key() ? std::nullopt : stored_->relay_to(sink);
  }
  DestinationFacts examine(const std::string& name, bool replace) override {
    return stored_->examine(name, replace);
  }
  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    // A spool in memory is as safe as the job's own memory, unless it could be swapped to a disk.
    const bool is_spool = options.draft && options.draft->is_spool;
    if (!encryption_.has_key() || (is_spool && examine(name, false).in_memory && !can_swap()))
      return stored_->create(name, options);
    CreateOptions notarised = options;
    notarised.notary = encryption_.keyring();
    return encryption_.encrypting(stored_->create(name, notarised), address_of(name));
  }
  void remove(const std::string& name, const std::string& id) override {
    stored_->remove(name, id);
  }
  void sweep() override { stored_->sweep(); }

 private:
  const Encryption& encryption_;
  const std::shared_ptr<Repository> stored_;
};

class EncryptedDrafts final : public Drafts {
 public:
  EncryptedDrafts(const Encryption& encryption, Drafts& stored)
      : encryption_(encryption), stored_(stored) {}

  std::uint64_t key_id() const override {
    return encryption_.has_key() ? encryption_.keyring()->id() : 0;
  }
  void sweep_beside(const Path& directory) noexcept override { stored_.sweep_beside(directory); }
  void clean_up(const Path& directory, const std::string& id) noexcept override {
    stored_.clean_up(directory, id);
  }
  void remove(const Path& directory, const std::string& id) noexcept override {
    stored_.remove(directory, id);
  }
  Path rescue_path(const Path& directory, const std::string& id) override {
    return stored_.rescue_path(directory, id);
  }
  std::unique_ptr<RecordSink> open_rescue(std::vector<RescueFile> files) override {
    return encryption_.encrypting_records(stored_.open_rescue(std::move(files)));
  }
  StoredChunks salvage(const std::vector<Path>& directories, const std::string& id,
                       const std::vector<Path>& files, const OpenRecord& /*open*/) override {
    StoredChunks chunks =
        stored_.salvage(directories, id, files, [this](MutableBytes record, const Path& pack) {
          return encryption_.open_record(record, pack);
        });
    chunks.records = encryption_.decrypting_any(std::move(chunks.records));
    return chunks;
  }

 private:
  const Encryption& encryption_;
  Drafts& stored_;
};

}  // namespace

std::shared_ptr<Repository> through(const Encryption& encryption,
                                    std::shared_ptr<Repository> repository) {
  return std::make_shared<EncryptedRepository>(encryption, std::move(repository));
}

std::unique_ptr<Drafts> through(const Encryption& encryption, Drafts& drafts) {
  return std::make_unique<EncryptedDrafts>(encryption, drafts);
}

}  // namespace ckpt
