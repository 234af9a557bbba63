// A job to try ckpt on. It holds known data on the GPU and in its own memory, keeps changing both,
// prints a numbered beat, and checks every byte when it gets SIGUSR1. It knows nothing of ckpt.

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <map>
#include <thread>
#include <vector>

#include "core/base/file.h"
#include "core/base/units.h"
#include "core/gpu/driver_library.h"

namespace ckpt {
namespace {

using Words = std::vector<std::uint64_t>;
constexpr std::size_t kBlockWords = kMiB / sizeof(std::uint64_t);
constexpr std::size_t kPageWords = 4 * kKiB / sizeof(std::uint64_t);

std::atomic<bool> check_wanted = false;

void say(const std::string& line) {
  write_all(STDOUT_FILENO, text_bytes(fmt::format("{} {}\n", ::getpid(), line)), "the output");
}

// Block `number` of the job's data: mostly bf16-like weights, with some zeros and some noise.
Words block_of(std::uint64_t number) {
  Words words(kBlockWords);
  std::uint64_t state = number * 0x9e3779b97f4a7c15 + 1;
  if (number % 32 >= 28 || number % 256 >= 192) return words;
  for (std::uint64_t& word : words) {
    state ^= state << 13U;
    state ^= state >> 7U;
    state ^= state << 17U;
    word = number % 32 >= 24 ? state : (state & 0x81ff81ff81ff81ff) | 0x3c003c003c003c00;
  }
  return words;
}

class GpuData {
 public:
  GpuData(std::uint64_t bytes, bool managed) : blocks_(bytes / kMiB) {
    void* context = nullptr;
    call("cuInit", 0U);
    call("cuDevicePrimaryCtxRetain", &context, 0);
    call("cuCtxSetCurrent", context);
    call("cuMemAlloc_v2", &data_, blocks_ * kMiB);
    call("cuMemAlloc_v2", &counter_, sizeof counter_);
    std::uint64_t unused = 0;
    if (managed) call("cuMemAllocManaged", &unused, kMiB, 1U);
    for (std::uint64_t i = 0; i < blocks_; ++i) {
      call("cuMemcpyHtoD_v2", data_ + i * kMiB, block_of(i).data(), kMiB);
    }
    const std::uint64_t zero = 0;
    call("cuMemcpyHtoD_v2", counter_, &zero, sizeof zero);
  }

  /// Counts on the GPU, and returns the new count.
  std::uint64_t beat() const {
    std::uint64_t count = 0;
    call("cuMemcpyDtoH_v2", &count, counter_, sizeof count);
    ++count;
    call("cuMemcpyHtoD_v2", counter_, &count, sizeof count);
    return count;
  }

  bool is_intact() const {
    Words found(kBlockWords);
    for (std::uint64_t i = 0; i < blocks_; ++i) {
      call("cuMemcpyDtoH_v2", found.data(), data_ + i * kMiB, kMiB);
      if (found != block_of(i)) return false;
    }
    return true;
  }

 private:
  template <typename... Arguments>
  void call(const char* function, Arguments... arguments) const {
    if (const int status = cuda_.call(function, arguments...)) {
      throw Error(Outcome::kUndone, fmt::format("{} failed with {}", function, status), "");
    }
  }

  DriverLibrary cuda_{"libcuda.so.1"};
  std::uint64_t blocks_;
  std::uint64_t data_ = 0;
  std::uint64_t counter_ = 0;
};

/// A thread restamps the first word of every page, round after round, and expects to find its
/// previous stamp there. So a snapshot that mixes pages from different moments is noticed.
class HostData {
 public:
  explicit HostData(std::uint64_t bytes) {
    for (std::uint64_t i = 0; i < bytes / kMiB; ++i) {
      Words& block = blocks_.emplace_back(block_of(i));
      for (std::size_t at = 0; at < kBlockWords; at += kPageWords) block[at] = 0;
    }
    std::thread([this] { restamp(); }).detach();
  }

  bool is_intact() const {
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      const Words expected = block_of(i);
      for (std::size_t at = 1; at < kBlockWords; at += kPageWords) {
        if (!std::equal(&expected[at], &expected[at] + kPageWords - 1, &blocks_[i][at]))
          return false;
      }
    }
    return !torn_;
  }

 private:
  void restamp() {
    for (std::uint64_t round = 0;; ++round) {
      for (Words& block : blocks_) {
        for (std::size_t at = 0; at < kBlockWords; at += kPageWords) {
          if (std::exchange(block[at], round + 1) != round) torn_ = true;
        }
      }
      std::this_thread::sleep_for(Duration(5));
    }
  }

  std::vector<Words> blocks_;
  std::atomic<bool> torn_ = false;
};

[[noreturn]] void work(std::uint64_t gpu_bytes, std::uint64_t host_bytes, bool managed) {
  std::optional<GpuData> gpu;
  std::string without_gpu = "none was asked for";
  try {
    if (gpu_bytes > 0) gpu.emplace(gpu_bytes, managed);
  } catch (const Error& error) {
    without_gpu = error.what();
  }
  const HostData host(host_bytes);
  say(gpu ? "ready on the GPU" : "ready without a GPU: " + without_gpu);

  bool counts_agree = true;
  for (std::uint64_t beat = 1;; ++beat) {
    const bool check = check_wanted.exchange(false);
    counts_agree = counts_agree && (!gpu || gpu->beat() == beat);
    say(fmt::format("beat {}", beat));
    if (check) {
      const bool intact = counts_agree && host.is_intact() && (!gpu || gpu->is_intact());
      say(intact ? "check passed" : "check FAILED");
    }
    for (int i = 0; i < 10 && !check_wanted; ++i) std::this_thread::sleep_for(Duration(10));
  }
}

int run(std::span<char*> words) {
  std::map<std::string, std::uint64_t> options = {
      {"--gpu-mem", kGiB}, {"--host-mem", 64 * kMiB}, {"--managed", 0}, {"--children", 0}};
  for (std::size_t i = 1; i < words.size(); i += 2) {
    const auto value = i + 1 < words.size() ? parse_size(words[i + 1]) : std::nullopt;
    if (!value || !options.contains(words[i])) {
      fmt::print(
          stderr,
          "usage: sample_job [--gpu-mem SIZE] [--host-mem SIZE] [--managed 1] [--children N]\n");
      return 2;
    }
    options[words[i]] = *value;
  }
  static_cast<void>(std::signal(SIGUSR1, [](int /*signal*/) { check_wanted = true; }));
  // With children, the parent leaves the GPU to them, as an inference server's front end does.
  bool uses_gpu = options["--children"] == 0;
  for (std::uint64_t i = 0; i < options["--children"] && !uses_gpu; ++i) uses_gpu = ::fork() == 0;
  work(uses_gpu ? options["--gpu-mem"] : 0, options["--host-mem"], options["--managed"] != 0);
}

}  // namespace
}  // namespace ckpt

int main(int argc, char** argv) {
  try {
    return ckpt::run({argv, static_cast<std::size_t>(argc)});
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "sample_job: %s\n", error.what()));
    std::_Exit(1);
  }
}
