#include "transport/s3/upload.h"

#include <fmt/core.h>

#include <deque>

#include "core/base/log.h"
#include "core/base/mapping_pool.h"
#include "core/base/ranges.h"
#include "core/format/index.h"
#include "core/store/claim.h"
#include "transport/s3/parent.h"

namespace ckpt::s3 {
namespace {

// Each pack is one request, so small ones keep many connections busy in little memory. Those of a
// huge job grow, to stay within kPacksMax.
std::uint64_t pack_bytes_after(std::size_t packs) {
  return (packs < 8192 ? 8 : packs < 16'384 ? 16 : packs < 32'768 ? 32 : 128) * kMiB;
}

class Upload final : public SnapshotSink {
 public:
  Upload(Folder folder, const CreateOptions& options)
      : folder_(std::move(folder)),
        bucket_(folder_.bucket()),
        replace_(options.replace),
        notary_(options.notary) {}

  ~Upload() override {
    requests_.fail(std::make_exception_ptr(os_error("upload", ECANCELED)));
    packer_.reset();
    requests_.wait();
    // A paused job must not wait for a lost store a second time.
    if (may_be_committed_ || bucket_.is_lost()) return;
    // If this fails, the claim lets `prune` finish this.
    log::if_fails(log::detail, [&] {
      const Bucket::Tidying tidying(bucket_);
      bucket_.erase_all(folder_.contents(id_ + "-").keys_of(id_));
      bucket_.erase(folder_.key_of(id_ + ".index"));
      bucket_.erase(folder_.key_of(claim_name(id_)));
    });
  }

  void begin(const std::optional<Folder>& parent) {
    put_claim();
    if (!parent) return;
    Inheritance taken = inherit(*parent, folder_, id_, notary_);
    packs_.assign(taken.packs.begin(), taken.packs.end());
    inherited_ = std::move(taken.chunks);
  }

  void write(Bytes record, Done done) override {
    packer_->post([this, record, done = std::move(done)] {
      RecordLocation location;
      const std::exception_ptr failure = thrown_by([&] { location = append(record); });
      done(location, failure);
    });
  }

  bool is_immediate() const override { return false; }
  bool wants_markers() const override { return false; }
  bool may_have(Hash hash) const override { return inherited_.contains(hash); }
  std::optional<RecordLocation> reuse(Hash hash, std::uint32_t length) override {
    const auto found = inherited_.find(hash);
    if (found == inherited_.end() || found->second.length != length) return std::nullopt;
    return found->second.record;
  }

  void commit(Manifest& manifest, std::span<const Extent> extents) override {
    send_pack();
    std::vector<Extent> renumbered(extents.begin(), extents.end());
    const std::vector<std::size_t> kept = keep_needed_packs(renumbered);
    const std::vector<std::byte> index = serialize_index(renumbered);
    describe_index(manifest, id_, index);
    // While the last packs are on their way.
    bucket_.put(folder_.key_of(manifest.index.name), index);
    requests_.wait();
    requests_.throw_if_failed();
    manifest.packs = transformed(kept, [this](std::size_t pack) { return packs_[pack]; });
    manifest.voucher = notary_ != nullptr ? voucher_for(*notary_, manifest, index) : "";
    publish(manifest);
  }

 private:
  void put_claim() {
    const std::string key = folder_.key_of(claim_name(id_));
    const std::string claim = Claim::ours(folder_.key(), {}).text();
    bucket_.put(key, text_bytes(claim));
    require_conditional_writes(folder_, key, claim, replace_);
  }

  RecordLocation append(Bytes record) {
    requests_.throw_if_failed();
    if (!buffer_) {
      pack_bytes_ = pack_bytes_after(packs_.size());
      const std::uint64_t buffers_max = std::clamp<std::uint64_t>(
          bucket_.options().memory / (pack_bytes_ + kRecordBytesMax), 2, bucket_.connections() + 1);
      while (!requests_.wait_briefly(buffers_max - 1)) requests_.throw_if_failed();
      buffer_ = buffers_.acquire(pack_bytes_ + kRecordBytesMax);
      packs_.push_back({fmt::format("{}-{:05}.pack", id_, packs_.size())});
    }
    std::uint64_t& used = packs_.back().bytes;
    const RecordLocation location{static_cast<std::uint32_t>(packs_.size() - 1),
                                  static_cast<std::uint32_t>(record.size()), used};
    std::memcpy(&buffer_->bytes()[used], record.data(), record.size());
    if ((used += record.size()) >= pack_bytes_) send_pack();
    return location;
  }

  void send_pack() {
    if (!buffer_) return;
    bucket_.start(requests_, [this, &pack = packs_.back(), buffer = std::exchange(buffer_, {})] {
      if (requests_.failed()) return;
      pack.etag =
          bucket_.put(folder_.key_of(pack.name), buffer->bytes().first(pack.bytes)).value_or("");
    });
  }

  std::vector<std::size_t> keep_needed_packs(std::vector<Extent>& extents) {
    std::vector<std::optional<std::uint32_t>> numbers(packs_.size());
    for (const Extent& extent : extents) {
      if (!extent.is_zero()) numbers.at(extent.record.pack) = 0;
    }
    std::vector<std::size_t> kept;
    for (std::size_t i = 0; i < packs_.size(); ++i) {
      if (numbers[i]) {
        numbers[i] = kept.size();
        kept.push_back(i);
      } else if (!packs_[i].name.empty()) {
        unneeded_.push_back(folder_.key_of(packs_[i].name));
      }
    }
    for (Extent& extent : extents) {
      if (!extent.is_zero()) extent.record.pack = numbers[extent.record.pack].value_or(0);
    }
    return kept;
  }

  void publish(const Manifest& manifest) {
    const Folder::Contents contents = folder_.contents();
    if (!contents.objects.contains(claim_name(id_)) || contents.lack_for(manifest)) throw swept();
    const std::string key = folder_.key_of(Folder::kManifest);
    const std::string text = serialize_manifest(manifest);
    const std::optional<Bucket::Text> previous =
        contents.has_manifest() ? bucket_.get(key) : std::nullopt;
    if (previous && !replace_) throw taken();
    const std::string replaced = previous ? writing_in(*previous) : "";

    // From here on, a request that seems to have failed may yet take effect.
    may_be_committed_ = true;
    const Headers condition = {previous ? std::pair("if-match", previous->etag)
                                        : std::pair("if-none-match", std::string("*"))};
    if (!bucket_.put(key, text_bytes(text), condition) &&
        bucket_.get(key).value_or(Bucket::Text()).bytes != text) {
      may_be_committed_ = false;
      throw taken();
    }
    // See Folder::sweep.
    if (!bucket_.get(folder_.key_of(claim_name(id_)), 1) && withdraw(text, previous, replaced)) {
      may_be_committed_ = false;
      throw swept();
    }
    try {
      const Bucket::Tidying tidying(bucket_);
      std::vector<std::string> spent = contents.keys_of(replaced);
      // Its writer may still be about to look for that.
      std::erase(spent, folder_.key_of(claim_name(replaced)));
      spent.insert(spent.end(), unneeded_.begin(), unneeded_.end());
      spent.push_back(folder_.key_of(claim_name(id_)));
      bucket_.erase_all(spent);
    } catch (const Error& error) {
      log::note(fmt::format("some objects are left for `ckpt prune`: {}", error.what()));
    }
  }

  // False if our manifest must stay: the sweep has seen it, and has removed the previous snapshot.
  bool withdraw(const std::string& text, const std::optional<Bucket::Text>& previous,
                const std::string& replaced) {
    const std::string key = folder_.key_of(Folder::kManifest);
    const std::optional<Bucket::Text> now = bucket_.get(key);
    if (!now || now->bytes != text) return true;
    if (replaced.empty() || !previous) {
      bucket_.erase(key, now->etag);
      return true;
    }
    if (folder_.contents().lack_for(parse_manifest(previous->bytes, folder_.address())))
      return false;
    bucket_.put(key, text_bytes(previous->bytes), {{"if-match", now->etag}});
    return true;
  }

  // Empty for a damaged manifest, whose objects are left to a sweep.
  std::string writing_in(const Bucket::Text& manifest) const {
    try {
      return writing_of(parse_manifest(manifest.bytes, folder_.address()).index.name);
    } catch (const Error&) {
      return "";
    }
  }

  Error taken() const {
    return {Outcome::kUndone, "another command has put a snapshot at " + folder_.address(),
            "Choose another destination, or run the command again with --force.",
            ErrorId::kDestinationTaken};
  }

  Error swept() const {
    return {Outcome::kUndone, "a part of the upload to " + folder_.address() + " has been removed",
            "Run the command again. `prune` removes an upload that has been silent for an hour.",
            ErrorId::kUploadLost};
  }

  const Folder folder_;
  Bucket& bucket_;
  const bool replace_;
  const Notary* const notary_;
  const std::string id_ = random_id();
  std::map<Hash, Extent> inherited_;
  std::deque<PackInfo> packs_;         // requests refer to them
  std::vector<std::string> unneeded_;  // the keys of packs that the manifest leaves out
  MappingPool buffers_;
  MappingPool::Buffer buffer_;  // of the last pack, until that is sent
  std::uint64_t pack_bytes_ = 0;
  bool may_be_committed_ = false;
  TaskGroup requests_;
  std::optional<WorkerPool> packer_{1};  // waits for a buffer, which writers must not
};

}  // namespace

std::unique_ptr<SnapshotSink> start_upload(const Folder& folder, const CreateOptions& options,
                                           const std::optional<Folder>& parent) {
  auto upload = std::make_unique<Upload>(folder, options);
  upload->begin(parent);
  return upload;
}

}  // namespace ckpt::s3
