#include "core/job/capture/suspended_gpus.h"

#include "core/base/scope_exit.h"
#include "core/job/journal/salvage.h"

namespace ckpt {

SuspendedGpus::SuspendedGpus(const Context& context, Survey& survey, Journal& journal)
    : GpuPause(context, survey, journal, context.engines.adopt({})) {}

void SuspendedGpus::arm(const CheckpointPlan& plan) {
  const std::unique_ptr<GpuEngine> engine = context_.engines.adopt({survey_.cuda});
  context_.report.engine = engine->name();
  streams_ = image_streams_of(engine->job());
  if (engine->device() != nullptr) engine->device()->add_streams(streams_);
  const std::vector<ExternalStream> external = engine->external_streams();
  if (external.empty()) return;

  for (const ExternalStream& stream : external) streams_.at(stream.stream).bytes = stream.bytes;
  StoredChunks chunks = find_external_chunks(context_, *engine, *survey_.suspension, {});
  context_.monitor().begin_phase("copy", "storage");
  ChunkStore& store = plan.late_store != nullptr ? *plan.late_store : *plan.store;
  // Its tasks must not outlive the chunks.
  ScopeExit stop_copying([&] {
    store.cancel();
    thrown_by([&] { store.drain(); });
  });
  store.copy_from(chunks);
  store.drain();
  stop_copying.dismiss();
}

std::optional<Error> SuspendedGpus::restore(const StoredChunks& /*chunks*/,
                                            std::span<const StreamInfo> /*streams*/) {
  report_pause();
  return std::nullopt;
}

}  // namespace ckpt
