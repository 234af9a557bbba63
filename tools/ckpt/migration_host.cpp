#include "tools/ckpt/migration_host.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <csignal>

#include "core/base/log.h"
#include "core/format/json_fields.h"
#include "core/job/arrival.h"
#include "core/job/restore.h"
#include "core/criu/run.h"
#include "transport/protocol.h"

namespace ckpt {

namespace {

constexpr std::chrono::minutes kFrozenTimeMax(10);

constexpr std::chrono::hours kLeftOverTimeMax(24);

auto age_of(const Path& path) {
  return std::chrono::file_clock::now() - std::filesystem::last_write_time(path);
}

std::optional<Path> if_given(const Path& path) {
  return path.empty() ? std::nullopt : std::optional(path);
}

Error error_in(const std::string& json, int status) {
  const Json result = Json::parse(json, nullptr, false);
  if (!result.is_object() || !result.contains("error")) {
    return {Outcome::kUndone, fmt::format("its `ckpt restore` ended with status {}", status),
            "See the server's log."};
  }
  return {Outcome::kUndone, result["error"].value("message", ""),
          result["error"].value("remedy", "")};
}

}  // namespace

MigrationHost::MigrationHost(const Context& context, Path snapshots, Path records)
    : context_(context), snapshots_(std::move(snapshots)), records_(std::move(records)) {
  require_privileges(true);
}

std::vector<Blocker> MigrationHost::check(const Manifest& job, const Arrival& arrival) {
  Blockers blockers;
  blockers.attempt([&] { find_criu(context_.settings.criu); });
  const RestoreRequest request{
      {arrival.clone, if_given(arrival.network), true},
      {if_given(arrival.standard_output), if_given(arrival.standard_error)},
      if_given(arrival.pid_file)};
  check_outputs(job, request, blockers);
  const Placement placement = plan_placement(
      {job, {}}, request.placement, {arrival.gpus, context_.settings.gpus.allowed}, blockers);
  // With --wait-gpu the user expects the memory to come free.
  if (blockers.empty() && arrival.wait_for_gpu_ms == 0)
    blockers.add(placement.shortages(job, gpu_needs(job)));

  return blockers.list();
}

void MigrationHost::prepare(const Arrival& arrival) {
  std::unique_lock lock(mutex_);
  // A client whose link broke asks again, and gets the first answer.
  const std::shared_future<void> preparation =
      preparations_
          .try_emplace(arrival.id, std::async(std::launch::deferred,
                                              [this, arrival] { restore_frozen(arrival); }))
          .first->second;
  lock.unlock();
  preparation.get();
}

void MigrationHost::restore_frozen(const Arrival& arrival) const {
  make_private_directory(records_);
  const Path record = records_ / arrival.id;
  if (!expect_arrival(record)) {
    if (find_arrival(record)) return;
    throw Error(Outcome::kUndone, "the server was restarted while it restored the job",
                "Migrate it again.");
  }
  std::vector<std::string> command = {own_program(), "restore",
                                      "--json",      "--quiet",
                                      "--arrival",   record,
                                      "--from",      snapshots_ / arriving_snapshot(arrival.id),
                                      "--wait-gpu",  fmt::format("{}ms", arrival.wait_for_gpu_ms)};
  if (arrival.clone) command.emplace_back("--clone");
  const std::map<std::string, std::string> options = {
      {"--netns", arrival.network},
      {"--pidfile", arrival.pid_file},
      {"--stdout", arrival.standard_output},
      {"--stderr", arrival.standard_error},
      {"--criu", context_.settings.criu.value_or("")},
      {"--gpu", fmt::format("{}", fmt::join(arrival.gpus, ","))}};
  for (const auto& [name, value] : options) {
    if (!value.empty()) command.push_back(fmt::format("{}={}", name, value));
  }
  const OutputCapture output;
  Subprocess restore({.command = command,
                      .environment = {fmt::format("CUDA_VISIBLE_DEVICES={}",
                                                  fmt::join(context_.settings.gpus.allowed, ","))},
                      .descriptors = {{1, output.fd()}, {2, STDERR_FILENO}},
                      .own_session = true});
  std::optional<int> status;
  while (!(status = restore.wait(kPollInterval))) {
    if (was_interrupted() || is_called_off(record)) restore.signal(SIGTERM);
  }
  if (*status != 0) throw error_in(output.text(), *status);
}

Decision MigrationHost::decide(const std::string& id, bool go) {
  make_private_directory(records_);
  Decision decision = decide_arrival(context_.storage, records_ / id, go);

  std::unique_lock lock(mutex_);
  const auto preparation = preparations_.extract(id);
  lock.unlock();
  if (preparation && decision.state == Decision::State::kAborted) {
    // The source may need the GPU that a restore under way is filling.
    preparation.mapped().wait();
    decision = decide_arrival(context_.storage, records_ / id, false);
  }
  return decision;
}

void MigrationHost::forget(const std::string& id) {
  // An open file is freed only as it is closed, which the source need not wait for.
  std::vector<UniqueFd> files;
  for (const std::string& name : {arriving_snapshot(id), precopy_snapshot(id)}) {
    for (const std::string& file : list_directory(snapshots_ / name))
      files.push_back(try_open(snapshots_ / name / file, O_PATH | O_NOFOLLOW));
    remove_tree(snapshots_ / name);
  }
  run_detached([files = std::move(files)]() mutable { files.clear(); });
}

void MigrationHost::give_up_on_old_arrivals() const noexcept {
  try {
    for (const Journal& journal : Journal::all()) {
      if (journal.step != Journal::Step::kArrived || journal.arrival.parent_path() != records_)
        continue;
      if (age_of(journal.arrival) < kFrozenTimeMax) continue;
      if (decide_arrival(context_.storage, journal.arrival, false).state !=
          Decision::State::kAborted)
        continue;
      log::event(fmt::format(
          "gave up on process {}, whose source has gone silent; its snapshot stays in {}",
          journal.top_process(), journal.source.string()));
    }
    for (const std::string& name : list_directory(snapshots_)) {
      const std::string id = name.substr(std::min(name.size(), arriving_snapshot("").size()), 16);
      const bool is_left_over =
          is_id(id) && (name == arriving_snapshot(id) || name == precopy_snapshot(id));
      if (is_left_over && age_of(snapshots_ / name) > kLeftOverTimeMax)
        remove_tree(snapshots_ / name);
    }
  } catch (const std::exception& error) {
    log::note(error.what());
  }
}

}  // namespace ckpt
