#include "core/encryption/encrypted_places.h"

namespace ckpt {
namespace {

// /proc/swaps has a heading, and then a line for each area.
bool can_swap() { return split(read_text("/proc/swaps").value_or(""), "\n").size() > 1; }

class EncryptedStorage final : public Storage {
 public:
  EncryptedStorage(const Encryption& encryption, Storage& stored)
      : encryption_(encryption), stored_(stored) {}

  std::uint64_t key_id() const override {
    return encryption_.has_key() ? encryption_.keyring()->id() : 0;
  }
  DestinationFacts examine(const Path& location, bool replace) override {
    return stored_.examine(location, replace);
  }
  std::unique_ptr<SnapshotWriter> create(const Path& location, const std::string& id, bool replace,
                                         const std::vector<ProcessId>& dependants) override {
    return encryption_.encrypting(stored_.create(location, id, replace, dependants), location);
  }
  // One in memory is as safe as the job's own, unless the GPU's state could go from it to a disk.
  std::unique_ptr<SnapshotWriter> create_spool(const Path& location, const std::string& id,
                                               const std::vector<ProcessId>& dependants) override {
    const bool is_plain =
        !encryption_.has_key() || (stored_.examine(location, false).in_memory && !can_swap());
    return (is_plain ? stored_ : *this).create(location, id, false, dependants);
  }
  void sweep_beside(const Path& location) noexcept override { stored_.sweep_beside(location); }
  void clean_up(const Path& location, const std::string& id) noexcept override {
    stored_.clean_up(location, id);
  }
  void remove(const Path& location, const std::string& id) noexcept override {
    stored_.remove(location, id);
  }
  // Its callers know which ID they want, so the name does not matter.
  Snapshot open(const Path& location, Trust trust) override {
    return encryption_.open(stored_.open(location, trust), location, std::nullopt);
  }
  Path rescue_path(const Path& location, const std::string& id) override {
    return stored_.rescue_path(location, id);
  }
  std::unique_ptr<RecordSink> open_rescue(std::vector<RescueFile> files) override {
    return encryption_.encrypting_records(stored_.open_rescue(std::move(files)));
  }
  StoredChunks salvage(const std::vector<Path>& locations, const std::string& id,
                       const std::vector<Path>& files, const OpenRecord& /*open*/) override {
    StoredChunks chunks =
        stored_.salvage(locations, id, files, [this](MutableBytes record, const Path& pack) {
          return encryption_.open_record(record, pack);
        });
    chunks.records = encryption_.decrypting_any(std::move(chunks.records));
    return chunks;
  }

 private:
  const Encryption& encryption_;
  Storage& stored_;
};

template <typename Place>
class EncryptedRepository : public Place {
 public:
  EncryptedRepository(const Encryption& encryption, std::shared_ptr<Place> stored)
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
    return encryption_.open(stored_->open(name, trust), address_of(name), address_of(name));
  }
  DestinationFacts examine(const std::string& name, bool replace) override {
    DestinationFacts facts = stored_->examine(name, replace);
    if (facts.format < 2 && encryption_.has_key()) throw needs_later_format();
    return facts;
  }
  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    CreateOptions marked = options;
    marked.notary = encryption_.keyring();
    return encryption_.encrypting(stored_->create(name, marked), address_of(name));
  }
  void remove(const std::string& name, const std::string& id) override {
    stored_->remove(name, id);
  }
  void sweep() override { stored_->sweep(); }

 protected:
  const Encryption& encryption_;
  const std::shared_ptr<Place> stored_;
};

class EncryptedPeer final : public EncryptedRepository<Peer> {
 public:
  using EncryptedRepository::EncryptedRepository;

  std::vector<Blocker> check(const Manifest& job, const Arrival& arrival) override {
    return stored_->check(job, arrival);
  }
  void prepare(const Arrival& arrival) override { stored_->prepare(arrival); }
  Decision decide(const std::string& id, bool go) override { return stored_->decide(id, go); }
  void forget(const std::string& id) override { stored_->forget(id); }
};

class EncryptedPipe final : public SnapshotRef {
 public:
  EncryptedPipe(const Encryption& encryption, std::unique_ptr<SnapshotRef> stored)
      : encryption_(encryption), stored_(std::move(stored)) {}

  std::string name() const override { return stored_->name(); }
  DestinationFacts examine(bool replace) override { return stored_->examine(replace); }
  // Unbound, since its reader chooses the name, and need not have the key.
  std::unique_ptr<SnapshotSink> create(const CreateOptions& options) override {
    return encryption_.encrypting(stored_->create(options), "");
  }
  Snapshot open(Trust trust) override {
    return encryption_.open(stored_->open(trust), "the snapshot on standard input", name());
  }
  // What vouches for the records comes last, so with a key they must land first.
  Copy copy_to(Pipeline& pipeline, SnapshotSink& sink) override {
    return encryption_.has_key() ? SnapshotRef::copy_to(pipeline, sink)
                                 : stored_->copy_to(pipeline, sink);
  }

 private:
  const Encryption& encryption_;
  const std::unique_ptr<SnapshotRef> stored_;
};

}  // namespace

std::unique_ptr<Storage> through(const Encryption& encryption, Storage& storage) {
  return std::make_unique<EncryptedStorage>(encryption, storage);
}

std::shared_ptr<Repository> through(const Encryption& encryption,
                                    std::shared_ptr<Repository> repository) {
  return std::make_shared<EncryptedRepository<Repository>>(encryption, std::move(repository));
}

std::shared_ptr<Peer> through(const Encryption& encryption, std::shared_ptr<Peer> peer) {
  return std::make_shared<EncryptedPeer>(encryption, std::move(peer));
}

std::unique_ptr<SnapshotRef> through(const Encryption& encryption,
                                     std::unique_ptr<SnapshotRef> pipe) {
  return std::make_unique<EncryptedPipe>(encryption, std::move(pipe));
}

}  // namespace ckpt
