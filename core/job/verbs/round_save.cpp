#include "core/job/verbs/round_save.h"

#include <fmt/core.h>
#include <unistd.h>

#include "core/job/preflight/host_checks.h"

namespace ckpt {
namespace {

bool is_missing(const Path& path) { return ::access(path.c_str(), F_OK) != 0 && errno == ENOENT; }

std::vector<Path> leave_out_unmade(const Context& context, std::vector<Path>& files) {
  std::vector<Path> unmade;
  std::ranges::copy_if(files, std::back_inserter(unmade), is_missing);
  for (const Path& path : unmade) {
    std::erase(files, path);
    context.blockers().add({0, fmt::format("--files {} does not exist yet", path.string()),
                            "Check the path, if the job is not about to make it.",
                            ErrorId::kBadPath, Blocker::Weight::kWarns});
  }
  return unmade;
}

// The snapshot would lack what the job has just made.
void refuse_if_made(const std::vector<Path>& unmade) {
  const auto made = std::ranges::find_if_not(unmade, is_missing);
  if (made == unmade.end()) return;
  throw Error(Outcome::kUndone, made->string() + " was made during the save",
              "Nothing is needed: the next save takes it.", ErrorId::kJobChanged);
}

}  // namespace

void save_round(const Context& context, const Round& round, const RoundTarget& target,
                SaveOptions options, Company& company) {
  const std::vector<Path> unmade =
      round.may_lack_files ? leave_out_unmade(context, options.capture.files) : std::vector<Path>();
  auto [lock, survey] = lock_running_job(context, options.pid, true);
  if (survey.processes[0] != round.job) {
    throw Error({{options.pid,
                  fmt::format("the job has ended, and another process has its PID {}", options.pid),
                  "Restore the job.", ErrorId::kNoProcess}});
  }
  SavePlan plan =
      plan_of(target.snapshot, {.parent = target.parent, .checked = round.checked}, options);
  // After the loss of one node, the others are ended with whatever snapshot there is.
  plan.with_trial |= (round.may_be_last || round.seat) && !options.skips_trial;
  plan.before_commit = [&] {
    company.before_commit();
    if (target.before_commit) target.before_commit();
  };
  company.join(survey, plan);
  Save phases(context, checked_for(context, {std::move(lock), std::move(survey)}, plan, options),
              plan);
  RoundLink& link = *round.link;
  bool is_last = options.stop;
  try {
    phases.prepare();
    company.before_pause();
    link.begin_pause();
    phases.pause();
    company.before_capture();
    phases.capture();
    refuse_if_made(unmade);
    link.end_capture();
    company.after_capture(phases);
    if (!is_last) {
      is_last = round.may_be_last && link.has_notice() && phases.can_hold();
      is_last ? phases.hold() : phases.release();
    }
    phases.commit();
    company.after_commit();
    if (is_last) {
      link.note_end_of_job();
      phases.kill();
    }
  } catch (...) {
    const Error cause = current_error();
    company.give_up(cause);
    throw phases.abort(cause);
  }
  phases.close();
}

}  // namespace ckpt
