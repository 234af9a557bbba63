// The sites that a job can be restored at.

#include <fmt/core.h>
#include <unistd.h>

#include "core/container/held_files.h"
#include "core/container/image.h"
#include "core/container/layer.h"
#include "core/container/mounts.h"
#include "core/job/group/rejoining.h"
#include "core/job/migration/arrival_record.h"
#include "core/job/rebuild/site.h"

namespace ckpt {
namespace {

/// Among this host's own processes, files and addresses.
class HostSite : public Site {
 public:
  HostSite(const Context& context, Snapshot& snapshot, const RestoreOptions& options,
           Original original)
      : Site(context, snapshot, options, original, {all_kinds().begin(), all_kinds().end()}) {}

  CriuRestore::Subject clear_way(const Path& /*directory*/) override {
    namespaces_.run([&] {
      for_each_kind(kinds_, &kinds::Kind::prepare_restore, manifest_, patience(),
                    context_.cancellation());
    });
    return {scope_.snapshot, namespaces_, stand_ins_};
  }

  void admit(const std::vector<pid_t>& tree, const Path& directory) override {
    Site::admit(tree, directory);
    check_restored_files(manifest_, tree, std::filesystem::canonical(directory));
  }

 private:
  // A closed connection keeps its port for a minute.
  virtual Duration patience() const { return std::chrono::seconds(70); }
};

/// The same for a job that is migrating here. Its source is paused meanwhile, so nothing waits that
/// need not, and the job runs only once that source has said GO.
class ArrivalSite final : public HostSite {
 public:
  ArrivalSite(const Context& context, Snapshot& snapshot, const RestoreOptions& options,
              const Arriving& arriving)
      : HostSite(context, snapshot, options, Original::kIsFrozen), record_(arriving.record) {
    if (arriving.filled_blocks >= 0) filled_blocks_ = BlockQueue::receive(arriving.filled_blocks);
  }

  bool has_time_to_verify() const override { return false; }
  bool leaves_job_frozen() const override { return true; }

  void prepare(Journal& journal) override {
    journal.arrival = record_;
    Site::prepare(journal);
  }

  void announce(Journal& journal) override {
    Site::announce(journal);
    complete_arrival(context_, journal);
  }

 private:
  Duration patience() const override { return Duration(0); }

  void check_site(Blockers& blockers) override {
    if (!manifest_.is_container()) return;
    blockers.add({0, "a container cannot migrate", "Start a container from its snapshot.",
                  ErrorId::kWrongSnapshot});
  }

  const Path record_;
};

/// A site of the kind `Alone` for one node of a job on several, which all come back together.
template <typename Alone>
class NodeSite final : public Alone {
 public:
  /// `detail` is the last argument for `Alone`.
  NodeSite(const Context& context, Snapshot& snapshot, const RestoreOptions& options,
           const auto& detail, Seat seat, const Rejoining::Surroundings& surroundings = {})
      : Alone(context, snapshot, options, detail),
        seat_(std::move(seat)),
        rejoining_(context, seat_, snapshot.manifest, surroundings) {}

  CriuRestore::Subject clear_way(const Path& directory) override {
    CriuRestore::Subject subject = Alone::clear_way(directory);
    subject.addresses = rejoining_.clear_way();
    return subject;
  }

  void finish(const Journal& journal, const PidMap& pids) override {
    Alone::finish(journal, pids);
    rejoining_.note_processes(journal.processes.at(0), pids);
  }

  bool can_do_without_worker() const override { return false; }
  Duration silence() const override { return rejoining_.patience(); }

  void before_running() override {
    rejoining_.open();
    Alone::before_running();
  }

 private:
  std::size_t nodes() const override { return seat_.addresses.size(); }

  const Seat seat_;
  Rejoining rejoining_;
};

/// A container, which has its own files, addresses and PIDs.
class ContainerSite : public Site {
 public:
  CriuRestore::Subject clear_way(const Path& directory) override {
    build_.emplace(manifest_, setup_, directory);
    CriuRestore::Subject subject{scope_.snapshot, build_->namespaces(), stand_ins_};
    build_->instruct(subject);
    return subject;
  }

  void finish(const Journal& journal, const PidMap& pids) override {
    build_->finish(journal.top_process());
    Site::finish(journal, pids);
  }

 protected:
  ContainerSite(const Context& context, Snapshot& snapshot, const RestoreOptions& options,
                Original original, ContainerSetup setup)
      : Site(context, snapshot, options, original,
             {&kinds::kCpu, &kinds::kClock, &kinds::kAttachments, &kinds::kRemadeFiles,
              &kinds::kSocketFiles, &kinds::kDatagramSenders, &kinds::kSocketOptions,
              &kinds::kSpentWatches, &kinds::kThreads, &kinds::kThreadStates, &kinds::kOutputs,
              &kinds::kIdentity, &kinds::kLimits}),
        setup_(std::move(setup)) {
    plan_ = {};  // CRIU makes its namespaces
  }

  void check_site(Blockers& blockers) override {
    check_container_setup(manifest_.container, setup_, blockers);
    if (!blockers.empty()) return;  // the rest is slow, and would say the same again
    check_image(context_.pipeline, manifest_.container, setup_, blockers);
    blockers.add(unusable_files_of_container(context_.pipeline, manifest_, setup_));
  }

  const ContainerSetup setup_;

 private:
  pid_t stand_in_root() const override { return ::getpid(); }

  std::optional<ContainerBuild> build_;
};

/// Without a runtime, a container gets the very root and mounts that it had.
class FormerContainerSite final : public ContainerSite {
 public:
  FormerContainerSite(const Context& context, Snapshot& snapshot, const RestoreOptions& options,
                      Original original)
      : ContainerSite(context, snapshot, options, original,
                      ContainerSetup::as_saved(snapshot.manifest.container, options.network)) {
    rebuilds_.add(kinds::kSavedFiles.rebuild(scope_));
  }

 private:
  // An overlay is one container's, but several may run in a plain directory.
  void check_site(Blockers& blockers) override {
    for (const pid_t pid : all_processes()) {
      if (!is_same_file(proc_path(pid, "root"), setup_.root) || !is_container(pid) ||
          (!upper_directory_of(setup_.root) && command_of(pid) != manifest_.processes[0].command))
        continue;
      blockers.add({pid,
                    fmt::format("the container is still running: process {} has its root", pid),
                    "End it first. To run a copy beside it, start a new container with the "
                    "annotation ckpt/restore-from.",
                    ErrorId::kJobRunning});
    }
    ContainerSite::check_site(blockers);
  }
};

/// A runtime has made a new root, which has only what the image has.
class NewContainerSite : public ContainerSite {
 public:
  NewContainerSite(const Context& context, Snapshot& snapshot, const RestoreOptions& options,
                   const ContainerSetup& setup)
      : ContainerSite(context, snapshot, adapted(options, setup), Original::kMayRun, setup) {
    rebuilds_.add(std::make_unique<PlacedLayer>(scope_, setup_));
  }

 private:
  static RestoreOptions adapted(RestoreOptions options, const ContainerSetup& setup) {
    options.redirections.share_input = true;
    // A process keeps the environment that it started with, so it gets the new one as its values.
    if (setup.spec) options.identity.environment = setup.spec->environment;
    return options;
  }

  void check_site(Blockers& blockers) override {
    if (manifest_.is_container()) return ContainerSite::check_site(blockers);
    blockers.add({0, "the snapshot is not of a container", "Restore it with `ckpt restore`.",
                  ErrorId::kWrongSnapshot});
  }
};

}  // namespace

std::unique_ptr<Site> make_site(const Context& context, Snapshot& snapshot, RestoreOptions options,
                                const SiteChoice& choice) {
  if (const auto* arriving = std::get_if<Arriving>(&choice)) {
    options.redirections.detached = true;
    return std::make_unique<ArrivalSite>(context, snapshot, options, *arriving);
  }
  if (const auto* seat = std::get_if<Seat>(&choice))
    return std::make_unique<NodeSite<HostSite>>(context, snapshot, options, Original::kIsGone,
                                                *seat);
  if (const auto* setup = std::get_if<ContainerSetup>(&choice))
    return std::make_unique<NewContainerSite>(context, snapshot, options, *setup);
  if (const auto* seated = std::get_if<SeatedContainer>(&choice)) {
    return std::make_unique<NodeSite<NewContainerSite>>(
        context, snapshot, options, seated->setup, seated->seat,
        Rejoining::Surroundings{seated->bundle, seated->setup.network()});
  }
  const Original original =
      options.clone || options.network ? Original::kMayRun : Original::kIsGone;
  if (snapshot.manifest.is_container())
    return std::make_unique<FormerContainerSite>(context, snapshot, options, original);
  return std::make_unique<HostSite>(context, snapshot, options, original);
}

}  // namespace ckpt
