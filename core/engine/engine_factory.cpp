#include "core/engine/engine_factory.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/engine/device/preemption_repair.h"
#include "core/engine/device/tracked_sharing.h"
#include "core/engine/injected_calls.h"
#include "core/engine/self_test.h"
#include "core/engine/stream/agent_stream.h"

namespace ckpt {
namespace {

void note_fallback(GpuJob& job, std::string_view engine, const std::string& reason) {
  job.objection = reason;
  log::note(fmt::format("using the slower {} engine: {}", engine, reason));
}

bool has_tracker(const GpuJob& job) {
  return std::ranges::any_of(job.processes, [](const CudaProcess& process) {
    return is_viable(process.id) && TrackerLink::find(process).has_value();
  });
}

// For an engine that does not use trackers, so that CRIU finds none of their threads or buffers.
void clear_trackers(const GpuJob& job) {
  for (const CudaProcess& process : job.processes) {
    std::optional<TrackerLink> link = TrackerLink::find(process);
    if (!link) continue;
    link->wait_until_idle();
    if (link->status().ram_bytes == 0) continue;
    link->call({tracker::Command::kFreeRam});
    link->end_session(true);
  }
}

class Factory final : public EngineFactory {
  using enum EngineChoice;

 public:
  Factory(GpuHost& host, Pipeline& pipeline, Tolerance tolerance)
      : host_(host), pipeline_(pipeline), tolerance_(std::move(tolerance)) {}

  std::unique_ptr<GpuEngine> choose(EngineChoice choice, GpuJob job,
                                    const Inventory& inventory) override {
    const bool may_use_device = !job.is_locked && (choice == kAuto || choice == kDevice);
    const std::set<pid_t> partners = tracked_sharing(job.processes).partners;
    if (!partners.empty() && !may_use_device) throw Error({needs_device_engine(*partners.begin())});
    if (job.processes.empty() || choice == kDriver) return compose(kDriver, job);
    if (choice == kAuto) {
      if (const std::optional<std::string> objection = objection_to_agent(job, inventory)) {
        if (!partners.empty()) {
          throw Error(Outcome::kRefused,
                      "the job shares GPU memory, and the device engine is in doubt: " + *objection,
                      "Add --engine device to use it all the same.", ErrorId::kGpuMemoryShared);
        }
        note_fallback(job, "driver", *objection);
        return compose(kDriver, job);
      }
    }
    if (may_use_device && has_tracker(job)) return compose(kDevice, job);
    if (choice == kDevice) throw Error({untracked_job(job.processes[0].id.pid)});
    return compose(kStream, job);
  }

  void arm(std::unique_ptr<GpuEngine>& engine, EngineChoice choice, const CheckpointPlan& plan,
           const Inventory& inventory) override {
    const bool is_device = engine->device() != nullptr;
    engine->job().place_near(inventory, pipeline_);
    try {
      if (engine->image().can_stream()) require_injected_calls(engine->job().processes);
      if (!is_device && !engine->job().is_locked) clear_trackers(engine->job());
      engine->arm(plan);
    } catch (const Error& error) {
      if (choice != kAuto || !engine->image().can_stream() ||
          pipeline_.cancellation().is_requested())
        throw;
      if (!tracked_sharing(engine->job().processes).partners.empty()) throw;
      note_fallback(engine->job(), is_device ? "stream" : "driver", error.what());
      engine->disarm();
      engine = compose(is_device ? kStream : kDriver, engine->job());
      if (is_device) return arm(engine, choice, plan, inventory);
    }
    if (!engine->image().can_stream()) AgentStream::free_kept_memory(engine->job().processes);
  }

  std::unique_ptr<GpuEngine> adopt(GpuJob job) override {
    return compose(has_tracker(job) ? kDevice : kStream, job);
  }

  std::unique_ptr<GpuEngine> for_snapshot(const Manifest& manifest, GpuJob job) override {
    return compose(manifest.has_device_memory() ? kDevice : kStream, job);
  }

  EngineResidue residue_in(pid_t pid) override {
    const std::optional<AgentLink> link = AgentLink::find(pid);
    const AgentStatus agent = link ? link->status() : AgentStatus();
    EngineResidue residue{agent.kept_bytes, agent.image_bytes, agent.diverted, agent.driver_thread};
    const auto tracker = TrackerLink::find({process_status(pid).value_or(ProcessStatus()).id});
    if (!tracker) return residue;
    const tracker::Status status = tracker->status();
    residue.is_gated = status.is_paused != 0;
    residue.tracked_bytes = status.tracked_bytes();
    residue.lacks_preemption = status.preemption == tracker::PreemptionState::kLost;
    if (status.unrepairable_contexts > 0) residue.obstacle = unrepairable_preemption(pid);
    residue.kept_bytes += std::min(status.ram_bytes, kStreamBytesMax);
    for (const tracker::GpuStatus& gpu : status.gpus) {
      residue.image_bytes += std::min(gpu.absent_bytes, kStreamBytesMax);
      residue.has_reserve = residue.has_reserve || gpu.reserve_bytes > 0;
    }
    return residue;
  }

  TrackedSharing sharing_among(const std::vector<CudaProcess>& cuda) override {
    return tracked_sharing(cuda);
  }

 private:
  std::unique_ptr<GpuEngine> compose(EngineChoice kind, const GpuJob& processes) {
    auto job = std::make_unique<GpuJob>(processes);
    job->tolerance = tolerance_;
    std::unique_ptr<ImageMover> image = std::make_unique<DriverCopy>();
    if (kind != kDriver) image = std::make_unique<AgentStream>(pipeline_, *job);
    auto device = kind == kDevice ? std::make_unique<DeviceMover>(pipeline_, *job) : nullptr;
    return std::make_unique<GpuEngine>(host_, pipeline_, std::move(job), std::move(image),
                                       std::move(device));
  }

  std::optional<std::string> objection_to_agent(const GpuJob& job, const Inventory& inventory) {
    // A container can bring a libcuda of its own, which the self-test says nothing about.
    host_.load();
    const Path tested = host_.library_of(::getpid()).value_or("");
    for (const CudaProcess& process : job.processes) {
      const Path used = host_.library_of(process.id.pid).value_or("");
      if (used.filename() == tested.filename()) continue;
      return fmt::format("process {} uses {}, and ckpt can test only {}", process.id.pid,
                         used.string(), tested.string());
    }
    return objection_to_streaming(host_, inventory, pipeline_.cancellation());
  }

  GpuHost& host_;
  Pipeline& pipeline_;
  const Tolerance tolerance_;
};

}  // namespace

Blocker untracked_job(pid_t pid) {
  return {pid, fmt::format("the device engine needs the tracker, which process {} lacks", pid),
          "Start the job with `ckpt run --track -- COMMAND`, or leave out --engine device.",
          ErrorId::kNotTracked};
}

Blocker needs_device_engine(pid_t pid) {
  return {
      pid,
      fmt::format("process {} shares GPU memory, which only the device engine can restore", pid),
      "Use ckpt's own commands, without --engine.", ErrorId::kGpuMemoryShared};
}

std::unique_ptr<EngineFactory> make_engine_factory(GpuHost& host, Pipeline& pipeline,
                                                   const Tolerance& tolerance) {
  return std::make_unique<Factory>(host, pipeline, tolerance);
}

}  // namespace ckpt
