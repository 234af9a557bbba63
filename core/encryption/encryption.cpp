#include "core/encryption/encryption.h"

#include <fmt/core.h>
#include <openssl/crypto.h>

#include "core/base/mapping_pool.h"
#include "core/encryption/binding.h"
#include "core/encryption/envelope.h"
#include "core/store/location.h"

namespace ckpt {
namespace {

// /proc/swaps has a heading, and then a line for each area.
bool can_swap() { return split(read_text("/proc/swaps").value_or(""), "\n").size() > 1; }

Error needs_its_key(const std::string& name, bool has_another) {
  return {Outcome::kRefused, name + " is encrypted" + (has_another ? " with another key" : ""),
          "Give the key that it was saved with, by --encrypt-key or CKPT_ENCRYPT_KEY.",
          has_another ? ErrorId::kWrongKey : ErrorId::kKeyNeeded};
}

Error not_encrypted(const std::string& name) {
  return {Outcome::kRefused, name + " is not encrypted, so the key cannot tell who has written it",
          "If you trust it, add --allow not-encrypted, or give no key.", ErrorId::kNotEncrypted};
}

class DecryptingSource final : public RecordSource {
 public:
  DecryptingSource(Pipeline& pipeline, const Keyring& keyring, std::unique_ptr<RecordSource> stored,
                   bool passes_plain)
      : keyring_(keyring), stored_(std::move(stored)), passes_plain_(passes_plain) {
    if (!stored_->is_immediate()) threads_.emplace(pipeline.threads());
  }

  void read(RecordLocation location, MutableBytes into, Done done) override {
    stored_->read(location, into, [=, this](const std::exception_ptr& failure) {
      if (failure) return done(failure);
      // Not on the one thread that completes all reads, nor on the workers, which wait for them.
      const auto finish = [=, this] { done(decrypt(location, into)); };
      threads_ ? threads_->post(finish) : finish();
    });
  }

  void expect(std::vector<RecordLocation>&& records) override {
    stored_->expect(std::move(records));
  }
  bool is_immediate() const override { return stored_->is_immediate(); }
  std::string pack_name(std::uint32_t pack) const override { return stored_->pack_name(pack); }
  RecordSource& as_stored() override { return stored_->as_stored(); }

 private:
  std::exception_ptr decrypt(RecordLocation location, MutableBytes record) const noexcept {
    try {
      const bool is_plain = load<RecordHeader>(record).encoding != Encoding::kEncrypted;
      if (is_plain ? passes_plain_ : keyring_.open_record(record)) return nullptr;
      throw damaged_record(*stored_, location);
    } catch (...) {
      return std::current_exception();
    }
  }

  const Keyring& keyring_;
  // Declared first, so that it outlives the source's own threads, which post to it.
  std::optional<WorkerPool> threads_;
  const std::unique_ptr<RecordSource> stored_;
  const bool passes_plain_;
};

template <typename Sink>
class SealingSink : public Sink {
 public:
  SealingSink(const Keyring& keyring, std::unique_ptr<Sink> stored)
      : keyring_(keyring), stored_(std::move(stored)) {}

  // Each caller holds a buffer of its own meanwhile, which bounds the number of these.
  void write(Bytes record, RecordSink::Done done) override {
    const auto buffer = std::make_shared<MappingPool::Buffer>();
    Bytes sealed;
    try {
      *buffer = buffers_.acquire(kRecordBytesMax);
      sealed = sealer_.seal_record(record, (*buffer)->bytes());
    } catch (...) {
      return done({}, std::current_exception());
    }
    stored_->write(sealed, [buffer, done = std::move(done)](RecordLocation location,
                                                            const std::exception_ptr& failure) {
      buffer->reset();
      done(location, failure);
    });
  }

  bool is_immediate() const override { return stored_->is_immediate(); }
  bool wants_markers() const override { return stored_->wants_markers(); }
  void check_reusable(Pipeline& pipeline) override { stored_->check_reusable(pipeline); }
  bool has_checked(Hash hash) const override {
    return stored_->has_checked(keyring_.name_of(hash));
  }
  bool may_have(Hash hash) const override { return stored_->may_have(keyring_.name_of(hash)); }
  void look_ahead(Hash hash, std::uint32_t length) override {
    stored_->look_ahead(keyring_.name_of(hash), length);
  }
  std::optional<RecordLocation> reuse(Hash hash, std::uint32_t length) override {
    return stored_->reuse(keyring_.name_of(hash), length);
  }

 protected:
  const Keyring& keyring_;
  Sealer sealer_{keyring_};
  MappingPool buffers_;
  const std::unique_ptr<Sink> stored_;
};

class EncryptingSink final : public SealingSink<SnapshotSink> {
 public:
  EncryptingSink(Pipeline& pipeline, const Keyring& keyring, std::unique_ptr<SnapshotSink> stored,
                 const std::string& address)
      : SealingSink(keyring, std::move(stored)),
        pipeline_(pipeline),
        binding_(binding_for(address)) {}

  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    commit_envelope(pipeline_, keyring_, *stored_, *this, manifest, extents, binding_);
  }
  void discard(RecordLocation record) noexcept override { stored_->discard(record); }

  std::unique_ptr<RecordSource> read_back() override {
    std::unique_ptr<RecordSource> written = stored_->read_back();
    if (!written) return nullptr;
    return std::make_unique<DecryptingSource>(pipeline_, keyring_, std::move(written), false);
  }

 private:
  Pipeline& pipeline_;
  const std::string binding_;
};

}  // namespace

class Encryption::EncryptedRepository final : public Repository {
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
      if (one.summary.sealed.empty()) continue;
      std::optional<Summary> opened =
          keyring_ ? open_summary(*keyring_, one.summary) : std::nullopt;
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
  Relay relay() override { return keyring_ ? nullptr : stored_->relay(); }
  DestinationFacts examine(const std::string& name, bool replace) override {
    return stored_->examine(name, replace);
  }
  std::unique_ptr<SnapshotSink> create(const std::string& name,
                                       const CreateOptions& options) override {
    // A spool in memory is as safe as the job's own memory, unless it could be swapped to a disk.
    const bool is_spool = options.draft && options.draft->is_spool;
    if (!keyring_ || (is_spool && examine(name, false).in_memory && !can_swap()))
      return stored_->create(name, options);
    CreateOptions notarised = options;
    notarised.notary = &*keyring_;
    return std::make_unique<EncryptingSink>(encryption_.pipeline_, *keyring_,
                                            stored_->create(name, notarised), address_of(name));
  }
  CheckedParts check_parent(Pipeline& pipeline, const std::string& name,
                            const Notary* notary) override {
    return stored_->check_parent(pipeline, name, keyring_ ? &*keyring_ : notary);
  }

  void remove(const std::string& name, const std::string& id) override {
    stored_->remove(name, id);
  }
  void sweep() override { stored_->sweep(); }
  std::vector<std::string> folders() override { return stored_->folders(); }

  // A note stays readable, so that `list` and `prune` need no key. A second line vouches for it.
  std::optional<Note> read_note(const std::string& name) override {
    std::optional<Note> note = stored_->read_note(name);
    if (!note) return note;
    const std::size_t end = std::min(note->text.find('\n'), note->text.size());
    const std::string proof(trimmed(note->text.substr(end)));
    note->text.resize(end);
    if (!note->doubt) note->doubt = doubt_of(address_of(note_file_name(name)), note->text, proof);
    return note;
  }
  bool swap_note(const std::string& name, const std::string& version,
                 const std::string& text) override {
    return stored_->swap_note(name, version,
                              keyring_ && !text.empty() ? text + "\n" + proof_for(text) : text);
  }

 private:
  std::string proof_for(const std::string& text) const {
    return fmt::format("{:016x} {}", keyring_->id(),
                       keyring_->voucher_for(text_bytes("note " + text)));
  }

  std::optional<Error> doubt_of(const std::string& address, const std::string& text,
                                const std::string& proof) const {
    if (proof.empty()) {
      if (!keyring_ || encryption_.allowances_.plain) return std::nullopt;
      return not_encrypted(address);
    }
    if (!keyring_ || leading_number(proof, 16) != keyring_->id())
      return needs_its_key(address, keyring_.has_value());
    const std::string due = proof_for(text);
    if (proof.size() == due.size() && CRYPTO_memcmp(proof.data(), due.data(), due.size()) == 0)
      return std::nullopt;
    return Error(Outcome::kDamaged, address + " has been changed by someone without the key",
                 "Find out who can write there, and then remove it.", ErrorId::kDamaged);
  }

  const Encryption& encryption_;
  const std::optional<Keyring>& keyring_ = encryption_.keyring_;
  const std::shared_ptr<Repository> stored_;
};

class Encryption::EncryptedDrafts final : public Drafts {
 public:
  EncryptedDrafts(const Encryption& encryption, Drafts& stored)
      : encryption_(encryption), stored_(stored) {}

  std::uint64_t key_id() const override { return keyring_ ? keyring_->id() : 0; }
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
    std::unique_ptr<RecordSink> sink = stored_.open_rescue(std::move(files));
    if (!keyring_) return sink;
    return std::make_unique<SealingSink<RecordSink>>(*keyring_, std::move(sink));
  }
  StoredChunks salvage(const std::vector<Path>& directories, const std::string& id,
                       const std::vector<Path>& files, const OpenRecord& /*open*/) override {
    StoredChunks chunks =
        stored_.salvage(directories, id, files, [this](MutableBytes record, const Path& pack) {
          const std::optional<RecordHeader> header = parse_record_header(record);
          const auto message = header ? record_payload(*header, record) : std::nullopt;
          return message && encryption_.keyring_for(*message, pack).open_record(record);
        });
    if (!keyring_) return chunks;
    // Plain records pass too: only we could have written these, and a spool in memory has them.
    chunks.records = std::make_unique<DecryptingSource>(encryption_.pipeline_, *keyring_,
                                                        std::move(chunks.records), true);
    return chunks;
  }

 private:
  const Encryption& encryption_;
  const std::optional<Keyring>& keyring_ = encryption_.keyring_;
  Drafts& stored_;
};

Encryption::Encryption(Pipeline& pipeline, const std::optional<Key>& key, Allowances allowances)
    : pipeline_(pipeline), allowances_(allowances) {
  if (key) keyring_.emplace(*key);
}

std::shared_ptr<Repository> Encryption::around(std::shared_ptr<Repository> repository) const {
  return std::make_shared<EncryptedRepository>(*this, std::move(repository));
}

std::unique_ptr<Drafts> Encryption::around(Drafts& drafts) const {
  return std::make_unique<EncryptedDrafts>(*this, drafts);
}

std::unique_ptr<RecordSource> Encryption::around(std::unique_ptr<RecordSource> records) const {
  if (!keyring_) return records;
  return std::make_unique<DecryptingSource>(pipeline_, *keyring_, std::move(records),
                                            allowances_.plain);
}

const Keyring& Encryption::keyring_for(Bytes message, const std::string& name) const {
  const std::optional<Seal> seal = seal_of(message);
  if (keyring_ && (!seal || seal->key_id == keyring_->id())) return *keyring_;
  throw needs_its_key(name, keyring_.has_value());
}

Snapshot Encryption::open(Snapshot stored, const std::string& address, Trust trust) const {
  const std::string name = address == kPipeAddress ? kPipeInputName : address;
  if (stored.manifest.sealed.empty()) {
    if (!keyring_ || allowances_.plain) return stored;
    throw not_encrypted(name);
  }
  const Keyring& keyring = keyring_for(text_bytes(sealed_message(stored.manifest.sealed)), name);
  std::unique_ptr<RecordSource>& records = stored.chunks.records;
  records = std::make_unique<DecryptingSource>(pipeline_, keyring, std::move(records), false);
  const std::string binding = open_envelope(pipeline_, keyring, stored, name);
  if (trust != Trust::kOursUnderAnyName && !allowances_.renamed && !may_be_at(binding, address)) {
    throw Error(Outcome::kRefused,
                fmt::format("{} was saved as {}, at {}", name, binding, stored.manifest.created),
                "If you have moved it there yourself, add --allow renamed. With that, `ckpt copy` "
                "makes a snapshot that knows its new name.",
                ErrorId::kRenamed);
  }
  records->as_stored().describe(stored.chunks.extents, stored.manifest.streams);
  return stored;
}

}  // namespace ckpt
