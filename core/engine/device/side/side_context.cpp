#include "core/engine/device/side/side_context.h"

#include <fmt/format.h>

#include "core/base/scope_exit.h"
#include "core/engine/device/tracker_link.h"
#include "core/tracker/memory/blocks.h"

namespace ckpt {
namespace {

// A context grows with the GPU: it takes 524 MiB of an H100's 80 GiB.
constexpr std::uint64_t kCardPerContext = 128;

int number_of_gpu(const std::string& wanted) {
  int count = 0;
  must_succeed(tracker::Function<unsigned>("cuInit")(0));
  must_succeed(tracker::Function<int*>("cuDeviceGetCount")(&count));
  for (int number = 0; number < count; ++number) {
    std::array<std::uint8_t, 16> uuid{};
    if (!tracker::driver().gpu_uuid(uuid.data(), number) && uuid_text(uuid) == wanted)
      return number;
  }
  throw Error(Outcome::kUndone, "ckpt cannot open one of the job's GPUs",
              "Check that nvidia-smi lists it here.", ErrorId::kDriverFailed);
}

}  // namespace

void must_succeed(tracker::Failure failure) {
  if (!failure) return;
  throw Error(Outcome::kUndone,
              fmt::format("ckpt's own call of {} failed with error {}", failure.call, failure.code),
              "Look for the driver's reason in dmesg (NVRM, Xid). With --host-mem 0, ckpt makes "
              "no such calls.",
              ErrorId::kDriverFailed);
}

// As much again stays free for what the driver allocates for the job by itself, and cannot wait
// for. Each process also needs room to take its memory back.
std::uint64_t room_for_side_context(std::uint64_t total_bytes, unsigned processes) {
  return 2 * total_bytes / kCardPerContext + processes * (tracker::kPieceBytes + 64 * kMiB);
}

bool allows_many_contexts(const std::string& uuid) {
  constexpr int kComputeModeAttribute = 20;
  int mode = 0;
  must_succeed(tracker::driver().gpu_attribute(&mode, kComputeModeAttribute, number_of_gpu(uuid)));
  return mode == 0;
}

SideContext::SideContext(const std::string& uuid) {
  ScopeExit undo([this] { release(); });
  open(0, number_of_gpu(uuid));
  undo.dismiss();
}

SideContext::SideContext(const tracker::Status& job) {
  ScopeExit undo([this] { release(); });
  for (std::size_t gpu = 0; gpu < tracker::kGpusMax; ++gpu) {
    if (job.gpus[gpu].tracked_bytes > 0) open(gpu, number_of_gpu(uuid_text(job.gpus[gpu].uuid)));
  }
  undo.dismiss();
}

void SideContext::open(std::size_t gpu, int own_number) {
  must_succeed(tracker::driver().retain_primary(&gpus_[gpu].context, own_number));
  own_numbers_[gpu] = own_number;
  must_succeed(tracker::load_kernels(gpus_[gpu].context, gpus_[gpu].kernels));
  tracker::GpuStatus& room = status_.gpus[gpu];
  must_succeed(tracker::driver().memory_info(&room.free_bytes, &room.total_bytes));
}

void SideContext::release() {
  for (const std::optional<int>& number : own_numbers_) {
    if (number) tracker::driver().release_primary(*number).ignore();
  }
}

}  // namespace ckpt
