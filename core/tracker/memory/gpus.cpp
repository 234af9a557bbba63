#include "core/tracker/memory/gpus.h"

#include <algorithm>

asm(".pushsection .rodata\n"
    ".globl ckpt_kernels_ptx\n"
    ".hidden ckpt_kernels_ptx\n"
    "ckpt_kernels_ptx:\n"
    ".incbin \"" CKPT_KERNELS_FILE
    "\"\n"
    ".byte 0\n"
    ".popsection\n");

namespace ckpt::tracker {
namespace {

// Room for the kernels, and for the margin that the driver's Restore needs.
constexpr std::uint64_t kReserveBytes = 32 * kMiB;

void* active_primary_context(int gpu) {
  unsigned flags = 0;
  int is_active = 0;
  void* context = nullptr;
  if (driver().primary_state(gpu, &flags, &is_active) || is_active == 0 ||
      driver().retain_primary(&context, gpu)) {
    return nullptr;
  }
  // It is the job's to destroy.
  driver().release_primary(gpu).ignore();
  return context;
}

}  // namespace

bool Gpus::attach(int number) {
  if (static_cast<std::size_t>(number) >= kGpusMax) return false;
  if (gpus_[number].context != nullptr) return true;
  gpus_[number].context = active_primary_context(number);
  if (gpus_[number].context == nullptr) return false;
  attached_ |= std::uint64_t{1} << static_cast<unsigned>(number);
  driver().gpu_uuid(status_.gpus[number].uuid.data(), number).ignore();
  take_reserve(number);
  return true;
}

std::optional<int> Gpus::number_of(void* context) {
  for (int number = 0; context != nullptr && number < static_cast<int>(kGpusMax); ++number) {
    if (gpus_[number].context == context) return number;
  }
  return std::nullopt;
}

std::optional<int> Gpus::current() {
  void* context = nullptr;
  int number = 0;
  if (driver().current_context(&context)) return std::nullopt;
  if (!number_of(context) && !driver().current_gpu(&number)) attach(number);
  return number_of(context);
}

void Gpus::detach(int number) {
  release_reserve(number);
  gpus_[number] = {};
  attached_ &= ~(std::uint64_t{1} << static_cast<unsigned>(number));
  for (Gpu& other : gpus_) other.peers[number] = false;
}

void Gpus::enter_any() {
  const auto* gpu =
      std::ranges::find_if(gpus_, [](const Gpu& one) { return one.context != nullptr; });
  if (gpu != gpus_.end()) driver().set_context(gpu->context).ignore();
}

void Gpus::mark_work() {
  for (Gpu& gpu : gpus_) {
    if (gpu.context == nullptr || driver().set_context(gpu.context)) continue;
    if (gpu.marker != nullptr || !driver().create_event(&gpu.marker, kUntimedEvent))
      driver().record_context(gpu.context, gpu.marker).ignore();
  }
}

bool Gpus::has_done_marked_work() const {
  return std::ranges::none_of(gpus_, [](const Gpu& gpu) {
    return gpu.marker != nullptr && driver().query_event(gpu.marker).code == kNotReady;
  });
}

void Gpus::take_reserve(int number) {
  Gpu& gpu = gpus_[number];
  const Properties properties{.gpu = number};
  Handle made = 0;
  if (gpu.context == nullptr || gpu.reserve != 0 ||
      driver().create(&made, kReserveBytes, &properties, 0)) {
    return;
  }
  gpu.reserve = made;
  status_.gpus[number].reserve_bytes = kReserveBytes;
}

void Gpus::release_reserve(std::size_t number) {
  if (gpus_[number].reserve != 0) driver().release(gpus_[number].reserve).ignore();
  gpus_[number].reserve = 0;
  status_.gpus[number].reserve_bytes = 0;
}

void Gpus::take_reserves() {
  for (int number = 0; number < static_cast<int>(kGpusMax); ++number) take_reserve(number);
}

void Gpus::release_reserves() {
  for (std::size_t number = 0; number < kGpusMax; ++number) release_reserve(number);
}

Failure Gpus::describe() {
  for (int number = 0; number < static_cast<int>(kGpusMax); ++number) {
    if (gpus_[number].context == nullptr) continue;
    GpuStatus& status = status_.gpus[number];
    CKPT_TRY(driver().set_context(gpus_[number].context));
    CKPT_TRY(driver().gpu_uuid(status.uuid.data(), number));
    CKPT_TRY(driver().memory_info(&status.free_bytes, &status.total_bytes));
  }
  return {};
}

std::vector<void*> Gpus::all_contexts() const {
  std::vector<void*> contexts = other_contexts_;
  for (int number = 0; number < static_cast<int>(kGpusMax); ++number) {
    if (void* context = active_primary_context(number)) contexts.push_back(context);
  }
  return contexts;
}

Failure load_kernels(void* context, std::array<void*, gpu::kKernels>& kernels) {
  void* module = nullptr;
  CKPT_TRY(driver().set_context(context));
  CKPT_TRY(driver().load_module(&module, ckpt_kernels_ptx));
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    CKPT_TRY(driver().find_kernel(&kernels[i], module,
                                  gpu::launch_of(static_cast<gpu::Kernel>(i), 0).name));
  }
  return {};
}

}  // namespace ckpt::tracker
