#include "transport/tcp/request_handler.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/format/index.h"
#include "core/pipeline/pipeline.h"
#include "core/store/collection.h"
#include "io/directory_repository.h"

namespace ckpt {

namespace {

constexpr std::size_t kUploadsMax = 64;
constexpr std::size_t kBlockersMax = 100;
constexpr std::size_t kRemovalsRemembered = 1024;

Error bad_request(const std::string& problem) {
  return {Outcome::kRefused, "the request is malformed: " + problem,
          "Use the same release of ckpt at both ends.", ErrorId::kPeerMismatch};
}

Error lost_upload() {
  return {Outcome::kUndone,
          "the server no longer has this upload: it was restarted, or waited too long",
          "Run the command again.", ErrorId::kUploadLost};
}

const std::string& checked_id(const std::string& id) {
  if (!is_id(id)) throw bad_request("an ID is not 16 hex digits");
  return id;
}

Bytes part_of(Bytes whole, std::uint64_t offset) {
  if (offset > whole.size()) throw bad_request("a part is out of range");
  return whole.subspan(offset, std::min(kPartBytes, whole.size() - offset));
}

Bytes keep(RequestHandler::Caller& caller, const std::string& text) {
  const Bytes bytes = text_bytes(text);
  caller.body.assign(bytes.begin(), bytes.end());
  return caller.body;
}

Manifest manifest_in(Bytes body) {
  return parse_manifest(text_of(body), "the manifest that was sent");
}

bool is_for_a_part(Verb verb) {
  return verb == Verb::kKnown || verb == Verb::kReuse || verb == Verb::kPut ||
         verb == Verb::kPutIndex || verb == Verb::kGetIndex || verb == Verb::kGet;
}

// A series renews its lease every few seconds.
bool is_for_a_note(Verb verb) { return verb == Verb::kReadNote || verb == Verb::kSwapNote; }

bool only_reads(Verb verb) {
  return verb == Verb::kReadNote || verb == Verb::kList || verb == Verb::kOpen ||
         verb == Verb::kGetIndex || verb == Verb::kGet;
}

// Each costs a reading of its manifest and index, and older ones seldom have more to offer.
constexpr std::size_t kParentsMax = 32;

}  // namespace

struct RequestHandler::Upload {
  std::atomic<Clock::time_point> last_used = Clock::now();
  std::string name;         // of its snapshot; the handler's mutex guards it
  std::shared_mutex mutex;  // shared by what may happen in parallel
  std::unique_ptr<DirectoryWriter> writer;
  std::vector<std::uint64_t> known;
  std::vector<std::byte> index;
};

RequestHandler::RequestHandler(LocalStorage& storage, Path directory, MigrationTarget* target,
                               ArrivalSpools* spools)
    : storage_(storage),
      directory_(std::move(directory)),
      snapshots_(directory_repository(storage, directory_)),
      upload_records_(server_state_in(directory_) / "uploads"),
      target_(target),
      spools_(spools) {
  make_directories_durably(directory_);
  make_private_directory(upload_records_.parent_path());
  make_private_directory(upload_records_);
  std::optional<LockFile> lock = LockFile::try_acquire(server_lock_in(directory_));
  if (!lock) {
    throw Error(Outcome::kRefused, "another server is using " + directory_.string(),
                "Give each its own --dir.", ErrorId::kInUse);
  }
  lock_.emplace(std::move(*lock));
  for (const std::string& id : list_directory(upload_records_)) discard(id);
}

RequestHandler::~RequestHandler() { expire_uploads(Duration(0)); }

RequestHandler::Response RequestHandler::handle(Caller& caller, const Request& request,
                                                Bytes body) noexcept {
  const Clock::time_point start = Clock::now();
  Response response;
  try {
    response = dispatch(caller, request, body);
  } catch (...) {
    const Error error = current_error();
    response = {{static_cast<std::uint32_t>(error.outcome()), error.what(), error.remedy()}, {}};
    response.reply.error_id = error.id();
  }
  Reply& reply = response.reply;
  const std::string verb(to_string(request.verb));
  metrics_.add("ckpt_server_requests_total",
               {{"verb", verb}, {"result", reply.outcome == 0 ? "ok" : to_string(reply.error_id)}});
  metrics_.observe("ckpt_server_request_duration_seconds", {{"verb", verb}}, seconds_since(start));
  metrics_.add("ckpt_server_received_bytes_total", {}, static_cast<double>(body.size()));
  metrics_.add("ckpt_server_sent_bytes_total", {}, static_cast<double>(response.body.size()));
  reply.blockers.resize(std::min(reply.blockers.size(), kBlockersMax));
  if ((is_for_a_part(request.verb) || is_for_a_note(request.verb)) && reply.outcome == 0)
    return response;

  std::string result = reply.outcome != 0       ? reply.message
                       : reply.blockers.empty() ? "ok"
                                                : reply.blockers[0].message;
  if (request.verb == Verb::kDecide && reply.outcome == 0) {
    result = reply.decision.state == Decision::State::kRunning
                 ? fmt::format("runs as process {}", reply.decision.pid)
             : reply.decision.state == Decision::State::kAborted ? "aborted"
                                                                 : "unknown";
  }
  const std::string& subject = !request.name.empty() ? request.name
                               : !request.id.empty() ? request.id
                                                     : request.arrival.id;
  log::event(fmt::format("{} {}{}{}: {} ({:.3f} s)", caller.host, verb, subject.empty() ? "" : " ",
                         subject, result, seconds_since(start)));
  return response;
}

RequestHandler::Response RequestHandler::dispatch(Caller& caller, const Request& request,
                                                  Bytes body) {
  if (caller.may_only_read && !only_reads(request.verb)) {
    throw Error(Outcome::kRefused, "this key may only list and read snapshots",
                "Use the key that the server was given with --key-file.", ErrorId::kNotPermitted);
  }
  switch (request.verb) {
    case Verb::kExamine: {
      const DestinationFacts facts =
          LocalStorage::examine(directory_of(request.name), request.replace);
      return {
          {.blockers = facts.blockers, .bytes = facts.free_bytes, .in_memory = facts.in_memory}};
    }
    case Verb::kBegin:
      return {begin(request)};
    case Verb::kKnown:
    case Verb::kReuse:
    case Verb::kPut:
    case Verb::kPutIndex:
      return add_to_upload(caller, request, body);
    case Verb::kCommit:
      return {{}, keep(caller, commit(request, body))};
    case Verb::kDiscard:
      discard(checked_id(request.id));
      return {};
    case Verb::kOpen:
      return {{}, keep(caller, serialize_manifest(open(caller, request).manifest))};
    case Verb::kGetIndex:
      if (hash_of(caller.body) != request.hash) {
        caller.body = serialize_index(open(caller, request).chunks.extents);
      }
      return {{}, part_of(caller.body, request.offset)};
    case Verb::kGet:
      return {{}, read(caller, request)};
    case Verb::kCheck:
      return {{.blockers = target().check(manifest_in(body), request.arrival)}};
    case Verb::kFill:
      return {{.filled = fill(request, body)}};
    case Verb::kPrepare:
      checked_id(request.arrival.id);
      target().prepare(request.arrival);
      return {};
    case Verb::kDecide:
      return {{.decision = target().decide(checked_id(request.id), request.go)}};
    case Verb::kForget:
      target().forget(checked_id(request.id));
      return {};
    case Verb::kList:
      return {{}, keep(caller, list(request.name))};
    case Verb::kSweep:
      snapshots_->sweep();
      return {};
    case Verb::kRemove:
      remove(request);
      return {};
    case Verb::kReadNote: {
      const Note note =
          snapshots_->read_note(directory_of(request.name).filename()).value_or(Note());
      if (note.doubt) throw Error(*note.doubt);
      return {{.version = note.version}, keep(caller, note.text)};
    }
    case Verb::kSwapNote:
      if (body.size() > kNoteBytesMax) throw bad_request("a note is too long");
      return {{.is_swapped = snapshots_->swap_note(directory_of(request.name).filename(),
                                                   request.version, std::string(text_of(body)))}};
  }
  throw bad_request("its verb is unknown");
}

Path RequestHandler::directory_of(const std::string& name) const {
  if (!is_snapshot_name(name) || S_ISLNK(lstat_of(directory_ / name).st_mode)) {
    throw Error(Outcome::kRefused, fmt::format("\"{}\" cannot be a snapshot's name", name),
                "Use one that has no slash, does not start with a dot, and is no link.",
                ErrorId::kBadPath);
  }
  return directory_ / name;
}

Path RequestHandler::spool_or_directory_of(const std::string& name) const {
  const Path directory = directory_of(name);
  return spools_ != nullptr ? spools_->find(name).value_or(directory) : directory;
}

MigrationTarget& RequestHandler::target() const {
  if (target_ != nullptr) return *target_;
  throw Error(Outcome::kRefused, "this server takes no migrations",
              "Start it with --allow-restore.", ErrorId::kNotPermitted);
}

// The snapshot that is being replaced first, and then the newest.
std::vector<Path> RequestHandler::possible_parents(const Path& directory) const {
  std::vector<std::pair<std::filesystem::file_time_type, Path>> found;
  for (const std::string& name : list_directory(directory_)) {
    const Path path = directory_ / name;
    if (!is_snapshot_name(name) || !S_ISDIR(lstat_of(path).st_mode)) continue;
    std::error_code error;
    const auto time = std::filesystem::last_write_time(path, error);
    found.emplace_back(path == directory ? decltype(time)::max() : time, path);
  }
  std::sort(found.rbegin(), found.rend());
  found.resize(std::min(found.size(), kParentsMax));
  return transformed(found, [](const auto& entry) { return entry.second; });
}

Reply RequestHandler::begin(const Request& request) {
  const Path directory = directory_of(request.name);
  std::unique_lock lock(mutex_);
  if (uploads_.size() >= kUploadsMax && !uploads_.contains(request.id)) {
    throw Error(Outcome::kRefused, "the server is busy with too many uploads", "Try again later.",
                ErrorId::kPeerBusy);
  }
  std::shared_ptr<Upload>& entry = uploads_[checked_id(request.id)];
  if (!entry) entry = std::make_shared<Upload>();
  entry->name = request.name;
  const std::shared_ptr<Upload> upload = entry;
  lock.unlock();

  try {
    const std::unique_lock exclusive(upload->mutex);
    if (!upload->writer) {
      if (auto facts = LocalStorage::examine(directory, request.replace); !facts.blockers.empty()) {
        throw Error(std::move(facts.blockers));
      }
      replace_text(upload_records_ / request.id, request.name);
      if (spools_ != nullptr && request.arriving_bytes > 0)
        spools_->reserve(request.name, request.arriving_bytes, request.arriving_gpu_bytes);
      upload->writer =
          storage_.create(spool_or_directory_of(request.name), request.id, request.replace, {});
      if (spool_or_directory_of(request.name) != directory) upload->writer->reuse_by_copying();
      for (const Hash hash :
           upload->writer->share_with(possible_parents(directory), !request.unchecked)) {
        upload->known.push_back(hash.low);
      }
    }
    return {.bytes = std::span(upload->known).size_bytes()};
  } catch (...) {
    discard(request.id);
    throw;
  }
}

std::shared_ptr<RequestHandler::Upload> RequestHandler::find_upload(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto entry = uploads_.find(id);
  if (entry == uploads_.end()) return std::make_shared<Upload>();
  entry->second->last_used = Clock::now();
  return entry->second;
}

RequestHandler::Response RequestHandler::add_to_upload(Caller& caller, const Request& request,
                                                       Bytes body) {
  const std::shared_ptr<Upload> upload = find_upload(request.id);
  if (request.verb == Verb::kPutIndex) {
    const std::unique_lock exclusive(upload->mutex);
    if (request.offset > upload->index.size() || request.offset + body.size() > kIndexBytesMax) {
      throw upload->writer ? bad_request("the index is out of order or too big") : lost_upload();
    }
    upload->index.resize(std::max(upload->index.size(), request.offset + body.size()));
    std::copy(body.begin(), body.end(),
              upload->index.begin() + static_cast<std::ptrdiff_t>(request.offset));
    return {};
  }
  const std::shared_lock shared(upload->mutex);
  if (!upload->writer) throw lost_upload();
  if (request.verb == Verb::kKnown) {
    const Bytes part = part_of(std::as_bytes(std::span(upload->known)), request.offset);
    caller.body.assign(part.begin(), part.end());
    return {{}, caller.body};
  }
  if (request.verb == Verb::kReuse) {
    const RecordLocation location =
        upload->writer->reuse(request.hash, request.length).value_or(RecordLocation());
    const MutableBytes record = caller.buffer.first(request.with_record ? location.bytes : 0);
    if (!record.empty()) read_now(*upload->writer->read_back(), location, record);
    return {{.location = location}, record};
  }
  const std::optional<RecordHeader> header = parse_record_header(body);
  if (!header || header->record_bytes() != body.size() ||
      !holds_content(body, header->hash, header->length))
    throw bad_request("a record fails its check");
  return {{.location = write_now(*upload->writer, body)}};
}

std::string RequestHandler::commit(const Request& request, Bytes body) {
  Manifest manifest = manifest_in(body);
  const std::shared_ptr<Upload> upload = find_upload(checked_id(request.id));
  std::unique_lock exclusive(upload->mutex);
  if (upload->writer) {
    const std::exception_ptr failure = thrown_by([&] {
      manifest.packs = upload->writer->packs();
      upload->writer->commit(manifest,
                             parse_index(upload->index, manifest, "the index that was sent"));
    });
    upload->writer.reset();
    exclusive.unlock();
    discard(request.id);
    if (failure) std::rethrow_exception(failure);
    if (!is_migration_snapshot(request.name)) {
      Metrics::Labels labels;
      for (const KeyValue& label : manifest.labels) labels[label.key] = label.value;
      metrics_.note_snapshot(series_name_of(request.name), labels);
    }
    return serialize_manifest(manifest);
  }

  // The answer to an earlier try may have been lost.
  try {
    manifest = storage_.open(spool_or_directory_of(request.name), Trust::kMustBeOurs).manifest;
  } catch (const Error&) {
    throw lost_upload();
  }
  if (!manifest.index.name.starts_with(request.id)) throw lost_upload();
  sync_directory(spool_or_directory_of(request.name));
  sync_directory(directory_);
  return serialize_manifest(manifest);
}

bool RequestHandler::fill(const Request& request, Bytes body) {
  MigrationTarget& gpus = target();
  const std::string name = arriving_snapshot(checked_id(request.arrival.id));
  if (request.offset > body.size()) throw bad_request("a part is out of range");
  Manifest job = manifest_in(body.first(request.offset));
  std::shared_ptr<Upload> upload;  // which does not expire meanwhile
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [id, one] : uploads_) upload = one->name == name ? one : upload;
  }
  if (!upload) throw lost_upload();
  std::shared_lock shared(upload->mutex);
  if (!upload->writer) throw lost_upload();
  job.packs = upload->writer->packs();
  shared.unlock();
  return gpus.fill(request.arrival, job,
                   parse_index(body.subspan(request.offset), job, "the index that was sent"));
}

void RequestHandler::discard(const std::string& id) {
  const std::shared_ptr<Upload> upload = find_upload(id);
  const std::unique_lock exclusive(upload->mutex);
  upload->writer.reset();
  const std::string name = read_text(upload_records_ / id).value_or("");
  if (is_snapshot_name(name)) {
    storage_.clean_up(directory_ / name, id);
    if (const auto spool = spools_ != nullptr ? spools_->find(name) : std::nullopt) {
      storage_.clean_up(*spool, id);
      spools_->end_upload(name);
    }
  }
  remove_tree(upload_records_ / id);
  const std::lock_guard lock(mutex_);
  uploads_.erase(id);
}

void RequestHandler::expire_uploads(Duration idle) {
  std::vector<std::string> expired;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [id, upload] : uploads_) {
      // One that a request has in hand is not idle, however long that takes.
      if (upload.use_count() > 1) upload->last_used = Clock::now();
      if (upload.use_count() == 1 && Clock::now() - upload->last_used.load() >= idle)
        expired.push_back(id);
    }
    std::erase_if(open_snapshots_, [](const auto& entry) { return entry.second.expired(); });
  }
  for (const std::string& id : expired) {
    discard(id);
    log::event("discarded the unfinished upload " + id);
  }
}

std::string RequestHandler::list(const std::string& prefix) {
  std::string lines;
  for (const Listing& listing : snapshots_->list(prefix)) {
    if (is_snapshot_name(listing.name)) lines += to_line(listing);
  }
  if (lines.size() > kBodyBytesMax) {
    throw Error(Outcome::kRefused, "the server has too many snapshots to list",
                "Remove some of them there.", ErrorId::kTooBig);
  }
  return lines;
}

// The answer to an earlier try may have been lost, and the name may be another snapshot's by now.
void RequestHandler::remove(const Request& request) {
  const std::string& id = checked_id(request.id);
  const std::lock_guard lock(removal_mutex_);
  if (std::find(removals_.begin(), removals_.end(), id) != removals_.end()) return;
  snapshots_->remove(directory_of(request.name).filename(), request.snapshot);
  removals_.push_back(id);
  if (removals_.size() > kRemovalsRemembered) removals_.pop_front();
}

// Held open, a snapshot stays readable even if it is replaced or deleted.
Snapshot& RequestHandler::open(Caller& caller, const Request& request) {
  const bool any = request.verb == Verb::kOpen;
  if (!any) {
    const std::lock_guard lock(mutex_);
    const auto entry = open_snapshots_.find({request.name, request.hash});
    caller.snapshot = entry != open_snapshots_.end() ? entry->second.lock() : nullptr;
    if (caller.snapshot) return *caller.snapshot;
  }
  caller.snapshot = std::make_shared<Snapshot>(
      storage_.open(spool_or_directory_of(request.name), Trust::kMustBeOurs));
  const Hash hash = caller.snapshot->manifest.index_hash;
  if (!any && hash != request.hash) {
    throw Error(Outcome::kUndone, request.name + " was replaced while it was being read",
                "Run the command again.", ErrorId::kReplaced);
  }
  const std::lock_guard lock(mutex_);
  std::weak_ptr<Snapshot>& entry = open_snapshots_[{request.name, hash}];
  if (const std::shared_ptr<Snapshot> same = entry.lock();
      same && same->manifest == caller.snapshot->manifest) {
    caller.snapshot = same;
  }
  entry = caller.snapshot;
  return *caller.snapshot;
}

Bytes RequestHandler::read(Caller& caller, const Request& request) {
  Snapshot& snapshot = open(caller, request);
  if (!lies_in_pack(request.location, snapshot.manifest))
    throw bad_request("a range is outside its pack");
  const MutableBytes into = caller.buffer.first(request.location.bytes);
  read_now(*snapshot.chunks.records, request.location, into);
  return into;
}

}  // namespace ckpt
