#include "tools/ckpt/series_options.h"

namespace ckpt {

void SeriesOptions::declare(CLI::App& app, cli::Help every_help) {
  cli::add(app, "--every", every, every_help);
  cli::add(app, "--keep", keep, "How many snapshots of the series stay (default: 2)");
  cli::add(
      app, "--lease", lease,
      "How long this command may be silent before another takes its series over (default: 20s)");
}

supervisor::Plan SeriesOptions::plan() const {
  if (every == Duration(0))
    throw Error(Outcome::kUsage, "--every needs a duration above 0", "Give one such as 10m.");
  if (lease && (*lease < kLeaseTermMin || *lease > kLeaseTermMax))
    throw Error(Outcome::kUsage, "--lease must be between 1s and 1h", "Give one such as 20s.");
  const supervisor::Plan usual;
  return {every, keep.value_or(usual.keep), lease.value_or(usual.lease_term)};
}

SupervisionOptions::SupervisionOptions(CLI::App& app) {
  using cli::add;
  CLI::Option* to = add(app, "--to", to_,
                        "Continue the job from this series or start it, save it there, and exit "
                        "with its status");
  const std::size_t earlier = app.get_options().size();
  series_.declare(app,
                  "Save the job each time that it has run this long (default: only at a notice)");
  add(app, "--files", save_.capture.files,
      "Also save this file or directory, and put it back with the job; repeatable");
  add(app, "--notice", notice_,
      "At this signal, take a last snapshot, end the job, and exit 75 (default: TERM)");
  add(app, "--fresh", is_fresh_, "Start anew, in spite of snapshots or of a finished job");
  nodes_.declare(app);
  add(app, "--label", save_.labels, "As for save");
  add(app, "--no-trial", save_.skips_trial, "As for save");
  cli::add_common_options(app, common_);
  const std::vector<CLI::Option*> options = app.get_options();
  for (CLI::Option* option : std::span(options).subspan(earlier)) option->needs(to);
}

std::optional<Supervision> SupervisionOptions::finish() const {
  if (!to_) return std::nullopt;
  Invocation saves = common_;
  auto& save = saves.request.verb.emplace<service::SaveJob>(save_);
  save.to = *to_;
  save.stop = true;
  saves.series = series_.plan();
  saves.series->is_fresh = is_fresh_;
  saves.series->may_lack_files = true;
  const std::optional<group::Membership> membership =
      nodes_.membership(saves.request.settings.peer_timeout);
  // Nodes would have to agree, in mid-save, on making it the last.
  if (!membership) saves.series->at_notice = supervisor::AtNotice::kEndSoon;
  // Standard output is the job's, and so is the terminal's last line.
  saves.output.to_standard_error = true;
  return Supervision{saves, notice_.number, membership};
}

}  // namespace ckpt
