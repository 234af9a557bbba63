#include "core/job/capture.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/job/dumpable.h"
#include "core/job/pause.h"
#include "core/process/attachments.h"
#include "core/process/sockets.h"

namespace ckpt {

namespace {

constexpr const char* kUsualSpool = "/dev/shm";

}  // namespace

Capture::Capture(const Context& context, pid_t pid, Blockers& blockers) : context_(context) {
  context.report.pid = pid;
  context.monitor().begin_phase("preflight", "ckpt");
  survey_ = survey_tree(pid);
  require_privileges(true);
  sweep_journals(context.storage);
  lock_.emplace(survey_.pids());

  const auto criu = run_detached([chosen = context.settings.criu] { return find_criu(chosen); });
  survey_gpu_use(survey_, blockers);
  check_dumpable(survey_, blockers);
  expected_bytes_ = survey_.gpu_bytes() + survey_.host_bytes();
  blockers.attempt([&] { check_criu_suits(criu_ = criu.get(), survey_); });
}

std::vector<HeldFile> describe_surroundings(Pipeline& pipeline, const std::vector<pid_t>& tree,
                                            Manifest& manifest) {
  manifest.attachments = find_attachments(tree);
  manifest.listeners = find_sockets(tree).listeners;
  std::vector<HeldFile> files = find_held_files(tree, manifest.attachments);
  if (auto lost = unreachable_files(files); !lost.empty()) throw Error(std::move(lost));
  manifest.needed_files = describe_needed_files(pipeline, files);
  return files;
}

Manifest describe_running_job(const Context& context, const Survey& survey) {
  Manifest manifest = describe_job(survey, SnapshotKind::kJob, "");
  describe_surroundings(context.pipeline, survey.pids(), manifest);
  return manifest;
}

Journal& Capture::begin(const std::string& id) {
  streaming_ = may_use_agent(context_, survey_);
  return journal_ = {.root = survey_.processes[0].pid,
                     .processes = survey_.processes,
                     .cuda = survey_.cuda,
                     .id = id};
}

bool Capture::has_room(const Path& spool, std::uint64_t bytes) const {
  const DestinationFacts facts = context_.storage.examine(spool, false);
  const std::uint64_t in_job = streaming_ ? 0 : survey_.gpu_bytes();
  const std::uint64_t room =
      facts.in_memory ? std::min(facts.free_bytes, minus_or_zero(context_.memory_budget(), in_job))
                      : facts.free_bytes;
  return facts.blockers.empty() && room >= bytes + bytes / 16;
}

std::optional<Path> Capture::fast_spool_for(std::uint64_t bytes) const {
  const Path spool = context_.settings.spool.value_or(kUsualSpool) / journal_.id;
  const bool fast = context_.settings.spool || context_.storage.examine(spool, false).in_memory;
  return fast && has_room(spool, bytes) ? std::optional(spool) : std::nullopt;
}

Path Capture::require_spool(bool for_gpu_only) const {
  const std::uint64_t bytes = !for_gpu_only ? expected_bytes_
                              : streaming_  ? survey_.gpu_bytes()
                                            : 0;
  if (const std::optional<Path> spool = fast_spool_for(bytes)) return *spool;
  Path spool = Path(kUsualDiskSpool) / journal_.id;
  if (!context_.settings.spool && has_room(spool, bytes)) return spool;
  throw Error(
      Outcome::kRefused,
      fmt::format("there is no room in {} for a spool of {}, which keeps the job safe until "
                  "it has arrived",
                  context_.settings.spool ? context_.settings.spool->string()
                                          : fmt::format("{} or {}", kUsualSpool, kUsualDiskSpool),
                  format_size(bytes)),
      "Name another directory with --spool, or raise --host-mem.");
}

}  // namespace ckpt
