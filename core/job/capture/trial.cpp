#include "core/job/capture/trial.h"

#include <sys/wait.h>

#include <csignal>

#include "core/base/log.h"
#include "core/process/resources.h"

namespace ckpt {
namespace {

void warn_of_no_trial(const Context& context, const std::string& cause) {
  context.blockers().add({0, "the snapshot has had no trial restore: " + cause,
                          "In a container, add --privileged.", "no-trial",
                          Blocker::Weight::kWarns});
}

std::set<pid_t> inner_ids_of(const std::vector<pid_t>& tree) {
  std::set<pid_t> ids;
  for (const pid_t pid : tree) {
    for (const pid_t thread : threads_of(pid)) ids.insert(inner_id(thread));
  }
  return ids;
}

}  // namespace

TrialRestore::TrialRestore(const Context& context, CriuDump& dump, const std::vector<pid_t>& tree,
                           Path directory)
    : context_(context), dump_(dump), directory_(std::move(directory)) {
  if (!context.privileges.clock) return;
  early_site_ = std::async(std::launch::async,
                           [this, tree] { return make_site(tree[0], inner_ids_of(tree), true); });
}

TrialRestore::~TrialRestore() {
  if (early_site_.valid()) early_site_.wait();
  for (const pid_t init : inits_) {
    ::kill(init, SIGKILL);
    ::waitpid(init, nullptr, 0);
  }
}

TrialRestore::Site TrialRestore::make_site(pid_t root, const std::set<pid_t>& pids, bool is_early) {
  Site site{directory_ / (is_early ? "early-trial" : "trial")};
  make_private_directory(site.directory);
  make_private_directory(site.directory / "files");
  site.namespaces = dump_.make_trial_namespaces(root, pids, site.directory / "files", is_early);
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
  dump_.try_restore({manifest, pids, site.namespaces, site.directory / "files", site.directory,
                     attachments.stand_ins()});
  context_.monitor().trace().span(Stage::kCriu, "trial restore", start);
}

void TrialRestore::run(const Manifest& manifest, const std::vector<pid_t>& tree) {
  if (!context_.privileges.clock) return warn_of_no_trial(context_, "ckpt lacks CAP_SYS_TIME");
  std::optional<Site> site;
  try {
    site = early_site_.get();
    return run_at(*site, manifest, tree);
  } catch (const Error& error) {
    // The job has run on since that site was made, and may have PIDs and mounts that it lacks.
    if ((site && error.id() != "trial-failed") || context_.cancellation().is_requested()) throw;
    log::detail(error.what());
  }
  try {
    site = make_site(tree[0], pids_of(manifest), false);
  } catch (const Error& error) {
    return warn_of_no_trial(context_, error.what());
  }
  run_at(*site, manifest, tree);
}

}  // namespace ckpt
