#include "core/job/capture/trial.h"

#include <fmt/core.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "core/base/log.h"
#include "core/container/setup.h"
#include "core/resources/attachments/reattachment.h"

namespace ckpt {
namespace {

Blocker no_trial(const Error& cause) {
  return {0, fmt::format("--stop cannot make its trial restore here: {}", cause.what()),
          "Run ckpt as root with CAP_NET_ADMIN, outside any user namespace; in a container, add "
          "--privileged. "
          "--no-trial ends the job without knowing that it can come back.",
          ErrorId::kNoTrial};
}

// The process whose mounts CRIU needs. It builds those of a container from ours.
pid_t with_mounts_for(const JobResources& resources) {
  return resources.is_container ? ::getpid() : resources.tree[0];
}

// As `ckpt restore` would have it, but in the trial's network, where it finds its addresses.
ContainerSetup site_for(const ContainerInfo& container, pid_t root, const Namespaces& namespaces) {
  ContainerSetup site = ContainerSetup::as_saved(container, proc_path(namespaces.init(), "ns/net"));
  // Its runtime has a source for each mount, even if the present one has lost its name.
  for (auto& [point, source] : site.mounts) {
    std::error_code gone;
    if (source.empty() && !std::filesystem::is_directory(proc_path(root, "root" + point), gone))
      source = "/dev/null";
  }
  namespaces.run([&] {
    if (::mount(site.root.c_str(), site.root.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0)
      throw os_error("mount the container's root for its trial restore", errno);
  });
  return site;
}

std::set<pid_t> inner_ids_of(const std::vector<pid_t>& tree) {
  std::set<pid_t> ids;
  for (const pid_t pid : tree) {
    for (const pid_t thread : threads_of(pid)) ids.insert(inner_id(thread));
  }
  return ids;
}

}  // namespace

void check_trial(const Context& context, const JobResources& resources, Blockers& blockers) {
  // Without these nothing can be saved, which is said elsewhere.
  if (!context.privileges.trace || !context.privileges.admin) return;
  try {
    context.criu.check_makes_trials(with_mounts_for(resources));
  } catch (const Error& error) {
    blockers.add(no_trial(error));
  }
}

TrialRestore::TrialRestore(const Context& context, CriuDump& dump, const JobResources& resources,
                           Path directory)
    : context_(context),
      dump_(dump),
      directory_(std::move(directory)),
      mounts_of_(with_mounts_for(resources)) {
  early_site_ = std::async(std::launch::async, [this, tree = resources.tree] {
    return make_site(inner_ids_of(tree), true);
  });
}

TrialRestore::~TrialRestore() {
  if (early_site_.valid()) early_site_.wait();
  for (const pid_t init : inits_) {
    ::kill(init, SIGKILL);
    ::waitpid(init, nullptr, 0);
  }
}

TrialRestore::Site TrialRestore::make_site(const std::set<pid_t>& pids, bool is_early) {
  Site site{directory_ / (is_early ? "early-trial" : "trial")};
  make_private_directory(site.directory);
  make_private_directory(site.directory / "files");
  site.namespaces =
      dump_.make_trial_namespaces(mounts_of_, pids, site.directory / "files", is_early);
  if (site.namespaces.init() != 0) inits_.push_back(site.namespaces.init());
  return site;
}

void TrialRestore::run_at(const Site& site, const Manifest& manifest,
                          const std::vector<pid_t>& tree) {
  const Clock::time_point start = Clock::now();
  PidMap pids;
  for (const pid_t pid : tree) pids[inner_id(pid)] = pid;
  const Reattachment attachments(manifest, {.detached = true, .discards_logs = true},
                                 site.namespaces);
  Snapshot none;
  CriuRestore::Subject subject{none, site.namespaces, attachments.stand_ins()};
  std::optional<ContainerSetup> place;
  std::optional<ContainerBuild> container;
  if (manifest.is_container()) {
    place = site_for(manifest.container, tree[0], site.namespaces);
    container.emplace(manifest, *place, site.directory).instruct(subject);
  }
  dump_.try_restore({manifest, pids, site.namespaces, site.directory / "files", site.directory,
                     subject.stand_ins, subject.container_options, context_.privileges.clock});
  context_.monitor().trace().span(Stage::kCriu, "trial restore", start);
}

void TrialRestore::run(const Manifest& manifest, const std::vector<pid_t>& tree) {
  std::optional<Site> site;
  try {
    site = early_site_.get();
    return run_at(*site, manifest, tree);
  } catch (const Error& error) {
    // The job has run on since that site was made, and may have PIDs and mounts that it lacks.
    if ((site && error.id() != ErrorId::kTrialFailed) || context_.cancellation().is_requested())
      throw;
    log::detail(error.what());
  }
  try {
    site = make_site(pids_of(manifest), false);
  } catch (const Error& error) {
    throw Error({no_trial(error)}).as(Outcome::kUndone);
  }
  run_at(*site, manifest, tree);
}

}  // namespace ckpt
