#pragma once

#include <atomic>

#include "core/pipeline/pipeline.h"
#include "transport/s3/credentials.h"
#include "transport/s3/replies.h"

namespace ckpt::s3 {

/// Well formed, and that of no object.
inline constexpr const char* kNoSuchEtag = "\"00000000000000000000000000000000\"";

/// The requests to one bucket, signed, and repeated while they fail for a passing reason. Any
/// thread may use it. What a method does not return as an outcome, it throws.
class Bucket {
 public:
  struct Options {
    std::string name;
    Duration timeout = std::chrono::seconds(60);  ///< For a request that gets nowhere.
    std::uint64_t memory = 512 * kMiB;            ///< For each upload or download.
  };

  /// The memory that keeps busy all the connections of a pipeline with so many threads.
  static std::uint64_t memory_for(unsigned threads);

  Bucket(Pipeline& pipeline, Settings settings, Options options);

  /// As the user would spell it.
  std::string address_of(const std::string& key) const;
  const Options& options() const { return options_; }
  Pipeline& pipeline() const { return pipeline_; }
  unsigned connections() const { return threads_.size(); }

  struct Text {
    std::string bytes;
    std::string etag;
  };
  /// Nothing if it is absent. With `bytes_max`, only its start.
  std::optional<Text> get(const std::string& key, std::uint64_t bytes_max = 0);
  /// False if it is absent or too short.
  [[nodiscard]] bool read(const std::string& key, std::uint64_t offset, MutableBytes into,
                          const std::function<bool()>& is_unwanted = nullptr);
  /// Its ETag, or nothing if `conditions` do not hold. They may fail because of an earlier try.
  std::optional<std::string> put(const std::string& key, Bytes body, Headers conditions = {});
  /// Within the store, from "BUCKET/KEY". Nothing if that is absent, or no longer has `etag`.
  std::optional<std::string> copy(const std::string& from, const std::string& etag,
                                  const std::string& key);
  /// False if `etag` is given, and the object has another.
  bool erase(const std::string& key, const std::string& etag = "");
  void erase_all(const std::vector<std::string>& keys);
  /// The keys that start with `prefix`, with those that go on past a slash as folders.
  Page list(const std::string& prefix, bool only_first = false);
  /// Whether a request has used up the timeout. All others then fail at once.
  bool is_lost() const { return is_lost_; }
  /// The store's time at its last answer, in seconds since 1970.
  std::int64_t time() const { return time_; }

  /// Runs `task` as part of `group`, on a connection's thread. It must not wait for another.
  void start(TaskGroup& group, std::function<void()> task) {
    threads_.post(group, std::move(task));
  }
  /// Runs `task(i)` for each i below `count` like that, and waits. Stops at the first failure.
  void for_each(std::size_t count, const std::function<void(std::size_t)>& task);

  /// For tidying up after a failure. While it lives, requests outlast the interruption that caused
  /// it, and are hardly repeated.
  class Tidying {
   public:
    explicit Tidying(Bucket& bucket);
    Tidying(const Tidying&) = delete;
    Tidying& operator=(const Tidying&) = delete;
    ~Tidying() { bucket_.is_tidying_ = false; }

   private:
    Bucket& bucket_;
  };

 private:
  struct Call {
    HttpRequest request;
    std::string key;
    Query query;
    std::function<bool(const HttpReply&)> is_whole;  ///< Of a good answer.
  };

  /// The good answer, or status 404 if the object is absent or fails a condition.
  HttpReply call(Call call);
  HttpReply call_on_condition(Call request);
  HttpReply try_once(const Call& call, const AccessKey& key, const std::string& body_sha256);
  [[noreturn]] void give_up(const Error& cause, bool for_good);
  Error error_for(const Call& call, const HttpReply& reply, const Fault& fault);

  Pipeline& pipeline_;
  const Settings settings_;
  const Options options_;
  const Endpoint endpoint_;
  Http http_;
  CredentialChain credentials_;
  std::atomic<std::int64_t> time_ = 0;
  std::atomic<bool> has_answered_ = false;
  std::atomic<bool> demands_md5_ = false;
  std::atomic<bool> is_tidying_ = false;
  std::atomic<bool> is_lost_ = false;
  std::mutex loss_mutex_;
  std::optional<Error> loss_;
  WorkerPool threads_;
};

}  // namespace ckpt::s3
