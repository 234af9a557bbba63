// The connections that --keep-connections carries from a job that is ended to its restore.

#include "core/base/log.h"
#include "core/resources/kind.h"
#include "core/resources/sockets/kept_connections.h"

namespace ckpt::kinds {
namespace kept {

class Keeping final : public Capture {
 public:
  explicit Keeping(const CaptureScope& scope) : scope_(scope) {}

  void check(const JobResources& job, Blockers& blockers) override {
    if (!scope_.options.keep_connections) return;
    if (!job.is_container && share_namespace(job.tree[0], ::getpid(), "net")) return;
    blockers.add({job.tree[0],
                  "the connections of a container, or of another network namespace, cannot be kept",
                  "Leave out --keep-connections.", ErrorId::kNetworkUnusable});
  }

  void capture(const JobResources& job, ChunkStore& /*store*/, ChunkStore& /*spool*/,
               Manifest& manifest) override {
    if (!scope_.options.keep_connections) return;
    manifest.has_kept_connections = connections_.emplace(manifest.id, job.sockets).count() > 0;
  }

  // The job has ended, so a failure leaves only the warning that they are closed.
  void after_end() noexcept override {
    if (!connections_) return;
    try {
      connections_->keep_for(*scope_.options.keep_connections);
      std::erase_if(scope_.warnings, [](const Blocker& warning) {
        return warning.id == ErrorId::kOuterConnections;
      });
    } catch (const std::exception& error) {
      log::note(fmt::format("the job's connections could not be kept: {}", error.what()));
    }
  }

 private:
  const CaptureScope& scope_;
  std::optional<KeptConnections> connections_;
};

class Taken final : public Rebuild {
 public:
  explicit Taken(const RestoreScope& scope) : scope_(scope) {}
  ~Taken() override {
    if (connections_) connections_->put_back();
  }

  void place_within(const Namespaces& /*namespaces*/, StandIns& stand_ins) override {
    if (!scope_.manifest.has_kept_connections) return;
    if (scope_.original == Original::kIsGone)
      connections_ = KeptConnections::take(scope_.manifest.id);
    if (connections_) return connections_->add_to(stand_ins);
    scope_.warnings.push_back(
        {0, "the job finds its TCP connections to the outside closed",
         "They go to one restore without --clone or --netns, on the same host, within the time "
         "that --keep-connections gave.",
         ErrorId::kOuterConnections, Blocker::Weight::kWarns});
  }

  void before_running() override {
    if (connections_) connections_->give_to_job();
  }

 private:
  const RestoreScope& scope_;
  std::optional<KeptConnections> connections_;
};

}  // namespace kept

const Kind kKeptConnections = {.capture = make<kept::Keeping>, .rebuild = make<kept::Taken>};

}  // namespace ckpt::kinds
