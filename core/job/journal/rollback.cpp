#include "core/job/journal/rollback.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/job/journal/salvage.h"
#include "core/job/journal/signals.h"
#include "core/job/migration/decision.h"
#include "core/job/preflight/gpu_needs.h"
#include "core/job/preflight/survey.h"
#include "core/os/host.h"
#include "core/pipeline/repeated_records.h"

namespace ckpt {
namespace {

void prefetch_external_state(const Context& context, GpuEngine& engine, const Journal& journal,
                             const std::optional<Path>& from, StoredChunks& chunks) {
  std::vector<StreamInfo> streams;
  std::uint64_t total = 0;
  for (const ExternalStream& external : engine.external_streams()) {
    streams.resize(std::max<std::size_t>(streams.size(), external.stream + 1));
    total += streams[external.stream].bytes = external.bytes;
  }
  if (streams.empty()) return;
  chunks = find_external_chunks(context, engine, journal, from);
  context.monitor().expect(total);
  engine.prefetch(chunks, streams,
                  keep_repeated_records(chunks, streams, context.read_ahead_bytes()));
}

void restore_gpu_state(const Context& context, Journal& journal, const RollbackOptions& options) {
  for (const CudaProcess& process : journal.cuda) {
    refuse_if_unreachable(process.id);
  }
  context.gpus.load();  // first, so that it starts up beside the steps below
  StoredChunks chunks;
  const auto engine = context.engines.adopt({journal.cuda, journal.gpus});
  engine->job().place_near(context.gpus.inventory(), context.pipeline);
  rescue_checkpoint(context, *engine, journal);
  for (const CudaProcess& process : journal.cuda) {
    if (is_viable(process.id) && context.engines.residue_in(process.id.pid).image_bytes > 0)
      context.report.engine = engine->name();
  }
  prefetch_external_state(context, *engine, journal, options.from, chunks);

  const auto leave_suspension = [&] {
    if (journal.state != JobState::kSuspended) return;
    options.wait.cancellation.throw_if_requested();
    context.journals.advance(journal, JobState::kPausing);
  };
  const auto forget_needs = [&] {
    for (const CudaProcess& process : journal.cuda) forget_gpu_needs(process.id);
  };
  engine->refill({.wait = options.wait,
                  .before_driver = leave_suspension,
                  .after_unlock = forget_needs,
                  .on_death = Refill::OnDeath::kLetOthersRun});
}

// Only "probably", since the kernel's count of such kills is the whole host's.
Error with_memory_as_cause(const Error& death) {
  return {death.outcome(), fmt::format("{}, probably for lack of memory", death.what()),
          fmt::format("{} Free memory first, or raise the limit of its cgroup.", death.remedy()),
          death.id()};
}

}  // namespace

void roll_back(const Context& context, Journal& journal, const RollbackOptions& options) {
  // A migration is called off first, since the target's copy may be on the GPU that this one needs.
  const bool called_off = !journal.peer.host.empty() && call_off_migration(context, journal);
  try {
    context.monitor().begin_phase("prepare", "ckpt");
    // With its pipes closed CRIU lets go by itself, and killing it could kill the job.
    wait_until_gone({journal.criu}, "CRIU to let go of the job", options.wait.cancellation);
    const Recovery recovery = rule_of(journal.state).recovery;
    if (recovery == Recovery::kContinue || recovery == Recovery::kEndIfBroken)
      continue_job(journal);
    if (!journal.cuda.empty()) restore_gpu_state(context, journal, options);
  } catch (const Error& error) {
    const bool none_left =
        !journal.cuda.empty() && std::ranges::none_of(journal.cuda, is_viable, &CudaProcess::id);
    if (error.outcome() != Outcome::kDied && !none_left) throw;
    // A survivor may still depend on chunks that are outside it, or on the journal's holder.
    const bool is_any_gated = std::ranges::any_of(journal.cuda, [&](const CudaProcess& process) {
      return is_viable(process.id) && context.engines.residue_in(process.id.pid).is_gated;
    });
    if (!is_any_gated && context.engines.adopt({journal.cuda})->external_streams().empty())
      context.journals.close(journal, context.drafts);
    throw error.as(Outcome::kDied);
  }
  context.journals.close(journal, context.drafts);
  if (!journal.processes.empty() && !is_viable(journal.processes[0]))
    throw death_of(journal.top_process());
  // Until the job ran here, the peer's snapshot might have been all that was left of it.
  if (called_off) forget_migration(context, journal.peer, journal.id);
}

GpuWait rollback_wait(const Context& context) {
  const Cancellation& cancellation = context.cancellation();
  return {cancellation.is_requested() ? Duration(0) : context.tuning.wait_for_gpu,
          cancellation.renewed()};
}

void begin_command(const Context& context, Journal& journal) {
  journal.earlier_memory_kills = out_of_memory_kills();
  journal.key_id = context.drafts.key_id();
  context.journals.write(journal);
}

Error abort_after(const Error& cause, const Context& context, Journal& journal) {
  // The command has already tried to bring the job back, and that is what failed.
  if (cause.outcome() == Outcome::kPaused) return cause;
  log::detail(fmt::format("rolling back: {}", cause.what()));
  try {
    roll_back(context, journal, {rollback_wait(context)});
  } catch (...) {
    const Error found = current_error();
    Error second = as_paused(found, journal);
    if (second.outcome() == Outcome::kDied && out_of_memory_kills() != journal.earlier_memory_kills)
      second = with_memory_as_cause(second);
    // The rollback has run into the cause itself, which need not be said twice.
    if (std::string_view(found.what()) == cause.what()) return second;
    return {second.outcome(), fmt::format("{}; {}", cause.what(), second.what()), second.remedy(),
            cause.id()};
  }
  return cause.outcome() == Outcome::kRefused ? cause : cause.as(Outcome::kUndone);
}

Error as_paused(const Error& error, const Journal& journal) {
  if (error.outcome() == Outcome::kDied) return error;
  return {Outcome::kPaused, fmt::format("the job is intact but paused: {}", error.what()),
          fmt::format("{} Then run `ckpt recover --pid {}`.", error.remedy(), journal.root),
          error.id()};
}

}  // namespace ckpt
