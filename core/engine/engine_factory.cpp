#include "core/engine/engine_factory.h"

#include <fmt/core.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/engine/self_test.h"
#include "core/engine/stream_engine.h"

namespace ckpt {
namespace {

void note_fallback(const std::string& reason) {
  log::note("using the slower driver engine: " + reason);
}

class Factory final : public EngineFactory {
 public:
  Factory(GpuHost& host, Pipeline& pipeline) : host_(host), pipeline_(pipeline) {}

  std::unique_ptr<GpuEngine> choose(EngineChoice choice, GpuJob job,
                                    const Inventory& inventory) override {
    if (job.processes.empty() || choice == EngineChoice::kDriver) return make<DriverEngine>(job);
    if (choice == EngineChoice::kAuto) {
      if (const std::optional<std::string> objection = objection_to_agent(job, inventory)) {
        note_fallback(*objection);
        return make<DriverEngine>(job);
      }
    }
    return make<StreamEngine>(job);
  }

  void arm(std::unique_ptr<GpuEngine>& engine, EngineChoice choice, const CheckpointPlan& plan,
           const Inventory& inventory) override {
    engine->place_near(inventory);
    try {
      engine->arm(plan);
    } catch (const Error& error) {
      if (choice != EngineChoice::kAuto) throw;
      note_fallback(error.what());
      engine->disarm();
      engine = make<DriverEngine>(engine->job());
    }
    if (!engine->can_stream()) StreamEngine::free_kept_memory(engine->job().processes);
  }

  std::unique_ptr<GpuEngine> adopt(GpuJob job) override { return make<StreamEngine>(job); }

  std::unique_ptr<GpuEngine> for_snapshot(const Manifest& /*manifest*/, GpuJob job) override {
    return make<StreamEngine>(job);
  }

  EngineResidue residue_in(pid_t pid) override {
    const std::optional<AgentLink> link = AgentLink::find(pid);
    const AgentStatus agent = link ? link->status() : AgentStatus();
    return {agent.kept_bytes, agent.image_bytes, agent.diverted, agent.driver_thread};
  }

 private:
  template <typename Engine>
  std::unique_ptr<GpuEngine> make(const GpuJob& job) {
    return std::make_unique<Engine>(host_, pipeline_, job);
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
};

}  // namespace

std::unique_ptr<EngineFactory> make_engine_factory(GpuHost& host, Pipeline& pipeline) {
  return std::make_unique<Factory>(host, pipeline);
}

}  // namespace ckpt
