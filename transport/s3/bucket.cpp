#include "transport/s3/bucket.h"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/encryption/cipher.h"
#include "transport/s3/backoff.h"

namespace ckpt::s3 {
namespace {

// An endpoint that has never answered is more likely wrong than busy.
constexpr Duration kBriefTimeout = std::chrono::seconds(3);
constexpr Duration kCopyPatience = std::chrono::seconds(60);
// Even with no time for a second try, the first needs some.
constexpr Duration kPatienceMin = std::chrono::seconds(1);

// S3 gives each about 90 MB/s, less the time until its answer starts, and a core can take in
// twelve. Some more stand by for what cannot wait.
unsigned connections_for(unsigned cores) { return std::clamp(16 * cores, 48U, 256U); }

bool is_among(const std::string& code, std::initializer_list<std::string_view> codes) {
  return std::ranges::count(codes, code) > 0;
}

bool may_pass(const Fault& fault) {
  return is_among(fault.code, {"InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout",
                               "ConditionalRequestConflict", "OperationAborted", "IncompleteBody",
                               "BadDigest", "XAmzContentSHA256Mismatch"});
}

// Those that tell of an object, and are not failures of the request.
bool is_outcome(const HttpReply& reply, const Fault& fault) {
  return fault.code == "NoSuchKey" || reply.status == 412 || reply.status == 416;
}

std::string content_md5_of(Bytes body) {
  std::array<unsigned char, 16> digest{};
  std::array<unsigned char, 25> text{};
  EVP_Digest(body.data(), body.size(), digest.data(), nullptr, EVP_md5(), nullptr);
  return {text.begin(), text.begin() + EVP_EncodeBlock(text.data(), digest.data(), digest.size())};
}

}  // namespace

Bucket::Bucket(Pipeline& pipeline, Settings settings, Options options)
    : pipeline_(pipeline),
      settings_(std::move(settings)),
      options_(std::move(options)),
      endpoint_(settings_.endpoint_of_bucket(options_.name)),
      http_(settings_.authorities()),
      credentials_(settings_, http_, pipeline.cancellation(),
                   std::max(options_.timeout, kPatienceMin)),
      // Not all at once, since they could take the PIDs of a job that has yet to be read.
      threads_(1, connections_for(pipeline.threads())) {}

std::uint64_t Bucket::memory_for(unsigned threads) {
  return std::max(Options().memory, 4 * kMiB * connections_for(threads));
}

Bucket::Tidying::Tidying(Bucket& bucket) : bucket_(bucket) { bucket.is_tidying_ = true; }

std::string Bucket::address_of(const std::string& key) const {
  return "s3://" + options_.name + (key.empty() ? "" : "/" + key);
}

HttpReply Bucket::try_once(const Call& call, const AccessKey& key, const std::string& body_sha256) {
  HttpRequest request = call.request;
  Endpoint target = endpoint_;
  target.path += path_text(call.key);
  address_and_sign(request, target, call.query,
                   {key, settings_.region(), "s3", body_sha256, std::time(nullptr)});
  Monitor::Gauges& gauges = pipeline_.monitor().gauges();
  const Counted under_way(gauges.storage_requests);
  const Clock::time_point start = Clock::now();
  HttpReply reply = http_.send(request);
  pipeline_.monitor().trace().span(Stage::kStorage, request.body.empty() ? "get" : "put", start);
  gauges.sent_bytes += request.body.size();
  gauges.stored_bytes += request.body.size() + reply.received;
  if (reply.status != 0) has_answered_ = true;
  if (const auto time = parse_http_date(reply.header("date"))) time_ = *time;
  return reply;
}

HttpReply Bucket::call(Call call) {
  const bool is_tidying = is_tidying_;
  const Cancellation cancellation =
      is_tidying ? pipeline_.cancellation().renewed() : pipeline_.cancellation();
  HttpRequest& request = call.request;
  request.is_unwanted = [this, cancellation, is_unwanted = request.is_unwanted] {
    return is_lost_ || cancellation.is_requested() || (is_unwanted && is_unwanted());
  };
  // TLS already guards the body, at a fraction of the cost.
  const std::string body_sha256 = endpoint_.scheme == "https" && !request.body.empty()
                                      ? "UNSIGNED-PAYLOAD"
                                      : sha256_of(request.body);
  const auto time_allowed = [&] {
    return is_tidying || !has_answered_ ? std::min(options_.timeout, kBriefTimeout)
                                        : options_.timeout;
  };
  Duration patience = request.patience;
  request.patience =
      std::min(patience, std::max(is_tidying ? time_allowed() : options_.timeout, kPatienceMin));
  // A later try moves bytes into the socket's buffers, so only the first tells when things stopped.
  std::optional<Clock::time_point> stuck_since;
  for (Backoff backoff;;) {
    cancellation.throw_if_requested();
    const bool lacks_md5 = !request.body.empty() && !request.headers.contains("content-md5");
    const bool adds_md5 = lacks_md5 && demands_md5_;
    if (adds_md5) request.headers["content-md5"] = content_md5_of(request.body);
    const AccessKey key = credentials_.current();
    HttpReply reply = try_once(call, key, body_sha256);
    if (reply.is_good() && (!call.is_whole || call.is_whole(reply))) return reply;
    const Fault fault = parse_fault(reply.body).value_or(Fault());
    if (is_outcome(reply, fault) && call.query.empty())
      return {.status = reply.status == 416 ? 416 : 404};
    // As a bucket with Object Lock does. It is too slow a hash to be sent unasked.
    if (lacks_md5 && !adds_md5 &&
        (fault.code == "MissingContentMD5" ||
         fault.message.find("Content-MD5") != std::string::npos)) {
      demands_md5_ = true;
      continue;
    }
    const bool has_expired = is_among(fault.code, {"ExpiredToken", "TokenRefreshRequired"}) ||
                             (reply.status == 403 && key.expires && time_ >= *key.expires);
    const bool is_passing = is_transient(reply) || may_pass(fault) ||
                            (reply.is_good() && fault.code.empty()) ||
                            (has_expired && credentials_.replace(key));
    const Error error = error_for(call, reply, fault);
    if (!is_passing) throw Error(error);
    log::detail(error.what());
    if (!stuck_since) stuck_since = reply.moved_at;
    const Clock::time_point deadline = *stuck_since + time_allowed();
    if (!backoff.pause(deadline, request.is_unwanted)) {
      cancellation.throw_if_requested();
      give_up(error, !is_tidying && !request.is_unwanted());
    }
    patience += patience / 2;
    request.patience =
        std::clamp(std::chrono::ceil<Duration>(deadline - Clock::now()), kPollInterval, patience);
  }
}

void Bucket::give_up(const Error& cause, bool for_good) {
  const Error error(has_answered_ ? Outcome::kUndone : Outcome::kRefused, cause.what(),
                    "Check the endpoint, its scheme and the network. If the store is only busy, "
                    "raise --peer-timeout.",
                    ErrorId::kPeerUnreachable);
  const std::lock_guard lock(loss_mutex_);
  if (for_good && !loss_) loss_ = error;
  is_lost_ = loss_.has_value();
  throw Error(loss_.value_or(error));
}

Error Bucket::error_for(const Call& call, const HttpReply& reply, const Fault& fault) {
  const std::string said =
      credentials_.without_secrets(reply.status == 0     ? reply.body
                                   : !fault.code.empty() ? fault.code + ": " + fault.message
                                   : reply.is_good()     ? "the answer is not what S3 gives"
                                                         : fmt::format("status {}", reply.status));
  const auto refusal = [&](const std::string& problem, const std::string& remedy, ErrorId id) {
    return Error(Outcome::kRefused, fmt::format("{} ({})", problem, said), remedy, id);
  };
  const std::string bucket = address_of("");
  const std::string region =
      fault.region.empty() ? reply.header("x-amz-bucket-region") : fault.region;
  if (fault.code == "NoSuchBucket") {
    return refusal(fmt::format("there is no bucket {} at {}", bucket, endpoint_.host),
                   "Check its name and the endpoint, or create it.", ErrorId::kNoBucket);
  }
  if (fault.code == "RequestTimeTooSkewed") {
    return refusal(fmt::format("this host's clock is {} s off the store's",
                               std::abs(std::time(nullptr) - time_)),
                   "Set the clock, as with `timedatectl set-ntp true`.", ErrorId::kClockSkew);
  }
  if (reply.status == 301 || reply.status == 307 ||
      is_among(fault.code, {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException",
                            "InvalidRegion"})) {
    return refusal(fmt::format("{} is not in the region {}", bucket, settings_.region()),
                   fmt::format("Set AWS_REGION to {}.", region.empty() ? "its region" : region),
                   ErrorId::kWrongRegion);
  }
  if (is_among(fault.code, {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken",
                            "InvalidTokenId", "ExpiredToken", "TokenRefreshRequired"})) {
    return refusal("the store rejects the access key from " + credentials_.origin(),
                   "Check the key's ID and secret, that they have no quotes around them, and that "
                   "its session has not expired.",
                   ErrorId::kBadCredentials);
  }
  const std::string request =
      fmt::format("{} {}", call.query.empty() ? call.request.method : "LIST", address_of(call.key));
  if (reply.status == 403 || reply.status == 401) {
    return refusal(fmt::format("the key from {} may not {}", credentials_.origin(), request),
                   "Allow it s3:ListBucket and s3:GetObject, and to write also s3:PutObject and "
                   "s3:DeleteObject.",
                   ErrorId::kNotPermitted);
  }
  if (reply.status == 507 || fault.code.ends_with("QuotaExceeded"))
    return refusal(bucket + " is full", "Remove some snapshots, or raise its quota.",
                   ErrorId::kNoSpace);
  return refusal(fmt::format("{} failed at {}", request, endpoint_.host),
                 "Check that the endpoint is that of an S3 service, and see its log.",
                 ErrorId::kStoreFailed);
}

// Some Ceph gateways match an ETag only without its quotes.
HttpReply Bucket::call_on_condition(Call request) {
  HttpReply reply = call(request);
  const auto etag = request.request.headers.find("if-match");
  if (reply.is_good() || etag == request.request.headers.end() || !etag->second.starts_with('"') ||
      get(request.key, 1).value_or(Text()).etag != etag->second) {
    return reply;
  }
  std::erase(etag->second, '"');
  return call(request);
}

std::optional<Bucket::Text> Bucket::get(const std::string& key, std::uint64_t bytes_max) {
  Call get{.key = key};
  if (bytes_max > 0) get.request.headers["range"] = fmt::format("bytes=0-{}", bytes_max - 1);
  HttpReply reply = call(get);
  // An empty object has no range.
  if (reply.status == 416 && bytes_max > 0) return this->get(key);
  if (!reply.is_good()) return std::nullopt;
  return Text{std::move(reply.body), reply.header("etag")};
}

bool Bucket::read(const std::string& key, std::uint64_t offset, MutableBytes into,
                  const std::function<bool()>& is_unwanted) {
  const std::string range = fmt::format("bytes={}-{}", offset, offset + into.size() - 1);
  // Less is all that there is only if the answer says so.
  const auto is_whole = [&](const HttpReply& reply) {
    return reply.received == into.size() ||
           reply.header("content-range").ends_with(fmt::format("/{}", offset + reply.received));
  };
  return call({{.headers = {{"range", range}}, .into = into, .is_unwanted = is_unwanted},
               key,
               {},
               is_whole})
             .received == into.size();
}

std::optional<std::string> Bucket::put(const std::string& key, Bytes body, Headers conditions) {
  const HttpReply reply = call_on_condition(
      {{"PUT", "", std::move(conditions), body}, key, {}, [](const HttpReply& good) {
         return !parse_fault(good.body);
       }});
  return reply.is_good() ? std::optional(reply.header("etag")) : std::nullopt;
}

std::optional<std::string> Bucket::copy(const std::string& from, const std::string& etag,
                                        const std::string& key) {
  Call copy{
      {"PUT", "", {{"x-amz-copy-source", path_text(from)}, {"x-amz-copy-source-if-match", etag}}},
      key};
  copy.request.patience = kCopyPatience;
  // S3 says 200 before it knows.
  copy.is_whole = [](const HttpReply& reply) { return parse_copied_etag(reply.body).has_value(); };
  return parse_copied_etag(call(copy).body);
}

bool Bucket::erase(const std::string& key, const std::string& etag) {
  Call erase{{"DELETE"}, key};
  if (etag.empty()) return call(erase).is_good();
  erase.request.headers["if-match"] = etag;
  try {
    return call_on_condition(erase).is_good() || !get(key, 1);
  } catch (const Error& error) {
    if (error.id() != ErrorId::kStoreFailed) throw;
    return this->erase(key);  // not every store has conditional deletes
  }
}

void Bucket::erase_all(const std::vector<std::string>& keys) {
  for_each(keys.size(), [&](std::size_t i) { erase(keys[i]); });
}

Page Bucket::list(const std::string& prefix, bool only_first) {
  Page all;
  Page page;
  Call list{.query = {{"list-type", "2"}, {"delimiter", "/"}, {"prefix", prefix}}};
  if (only_first) list.query["max-keys"] = "1";
  list.is_whole = [&](const HttpReply& reply) {
    std::optional<Page> parsed = parse_page(reply.body);
    if (parsed) page = std::move(*parsed);
    return parsed && (page.next.empty() || page.next != all.next);
  };
  do {
    call(list);
    for (Object& object : page.objects) {
      if (object.key.starts_with(prefix)) all.objects.push_back(std::move(object));
    }
    for (std::string& folder : page.folders) {
      if (folder.starts_with(prefix)) all.folders.push_back(std::move(folder));
    }
    list.query["continuation-token"] = all.next = page.next;
  } while (!all.next.empty() && !only_first);
  return all;
}

void Bucket::for_each(std::size_t count, const std::function<void(std::size_t)>& task) {
  TaskGroup group;
  for (std::size_t i = 0; i < count; ++i) {
    start(group, [&, i] {
      if (!group.failed()) task(i);
    });
  }
  group.wait();
  group.throw_if_failed();
}

}  // namespace ckpt::s3
