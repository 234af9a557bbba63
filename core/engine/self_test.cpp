#include "core/engine/self_test.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "core/base/log.h"
#include "core/engine/gpu_engine.h"
#include "core/engine/stream/agent_stream.h"
#include "core/gpu/driver_library.h"
#include "core/os/subprocess.h"
#include "core/pipeline/memory_pack.h"

namespace ckpt {
namespace {

constexpr const char* kSubjectVariable = "CKPT_SELF_TEST_SUBJECT";
constexpr const char* kPassed = "passed";
constexpr std::chrono::seconds kTimeout(60);
// Several chunks, and a ragged end.
constexpr std::size_t kPatternWords = 3 * kMiB + 77;

// The driver build has shown that it cannot be streamed, as opposed to bad luck on the way.
struct Unfit {
  std::string reason;
};

std::vector<std::uint64_t> pattern() {
  std::vector<std::uint64_t> words(kPatternWords);
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = (i + 1) * 0x9e3779b97f4a7c15;
  return words;
}

bool keep_pattern_until_asked() {
  const DriverLibrary cuda("libcuda.so.1");
  const std::vector<std::uint64_t> words = pattern();
  const std::size_t size = words.size() * sizeof words[0];
  void* context = nullptr;
  std::uint64_t memory = 0;
  char signal = 0;
  std::vector<std::uint64_t> found(words.size());
  return cuda.call("cuInit", 0U) == 0 && cuda.call("cuDevicePrimaryCtxRetain", &context, 0) == 0 &&
         cuda.call("cuCtxSetCurrent", context) == 0 &&
         cuda.call("cuMemAlloc_v2", &memory, size) == 0 &&
         cuda.call("cuMemcpyHtoD_v2", memory, words.data(), size) == 0 &&
         ::write(STDOUT_FILENO, "!", 1) == 1 && ::read(STDIN_FILENO, &signal, 1) == 0 &&
         cuda.call("cuMemcpyDtoH_v2", found.data(), memory, size) == 0 && found == words;
}

void checkpoint_and_restore(GpuHost& host, pid_t pid, const Cancellation& cancellation) {
  const Clock::time_point deadline = Clock::now() + kTimeout;
  const Tick tick = [&] {
    cancellation.throw_if_requested();
    if (Clock::now() > deadline) throw os_error("finish the self-test", ETIMEDOUT);
  };
  Monitor monitor;
  Pipeline pipeline(monitor, 2, cancellation);
  auto pack = std::make_unique<MemoryPack>();
  MemoryPack& sink = *pack;
  StoredChunks chunks{{}, std::move(pack)};
  ChunkStore store(pipeline, sink, Compression::kNever);
  auto job = std::make_unique<GpuJob>();
  job->processes = {{process_status(pid).value().id, host.driver_thread(pid).get(),
                     host.inventory().use_of(pid)}};
  auto agent = std::make_unique<AgentStream>(pipeline, *job);
  GpuEngine engine(host, pipeline, std::move(job), std::move(agent));

  engine.arm({.store = &store, .snapshot_id = random_id()});
  engine.lock(kTimeout);
  const std::vector<StreamInfo> streams = engine.checkpoint(tick).streams;
  chunks.extents = store.drain();
  if (streams[0].bytes < kPatternWords * sizeof(std::uint64_t)) {
    throw Unfit{"the driver does not keep its image where the agent looks"};
  }
  engine.prefetch(chunks, streams, 0);
  engine.restore({.tick = tick});
  engine.unlock();
  if (!engine.external_streams().empty()) throw Unfit{"the driver keeps its image after a restore"};
}

void run_self_test(GpuHost& host, const Gpu& gpu, const Cancellation& cancellation) {
  Pipe input = make_pipe();
  Pipe output = make_pipe();
  Subprocess subject({.command = {own_program()},
                      .environment = {fmt::format("{}=1", kSubjectVariable),
                                      "CUDA_VISIBLE_DEVICES=" + gpu.info.uuid},
                      .descriptors = {{0, input.read_end.get()}, {1, output.write_end.get()}}});
  output.write_end.reset();
  char ready = 0;
  if (!wait_readable(output.read_end.get(), kTimeout) ||
      ::read(output.read_end.get(), &ready, 1) != 1) {
    throw Error(Outcome::kUndone, "its process got no CUDA context; is the GPU full?", "",
                ErrorId::kDriverFailed);
  }
  std::exception_ptr failure;
  try {
    checkpoint_and_restore(host, subject.pid(), cancellation);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  input.write_end.reset();
  const std::optional<int> status = subject.wait(failure ? Duration(500) : Duration(kTimeout));
  if (status == 128 + SIGSEGV) throw Unfit{"the driver touches its image directly"};
  if (failure) std::rethrow_exception(failure);
  if (status != 0) throw Unfit{"GPU memory did not survive it"};
}

Path verdict_path(GpuHost& host, const Inventory& inventory) {
  const std::string library = host.library_of(::getpid()).value_or("");
  struct stat status {};
  ::stat(library.c_str(), &status);
  const std::string build =
      fmt::format("{} {} {} {} {}", inventory.driver_version, library, status.st_size,
                  status.st_mtime, to_hex(hash_of(agent_library())));
  return cache_directory() / ("self-test-" + to_hex(hash_of(text_bytes(build))));
}

}  // namespace

std::optional<std::string> objection_to_streaming(GpuHost& host, const Inventory& inventory,
                                                  const Cancellation& cancellation) {
  const Path path = verdict_path(host, inventory);
  std::optional<std::string> verdict = read_text(path);
  if (!verdict) {
    log::detail("testing the stream engine with driver " + inventory.driver_version);
    const auto emptiest =
        std::max_element(inventory.gpus.begin(), inventory.gpus.end(),
                         [](const Gpu& a, const Gpu& b) { return a.free_bytes < b.free_bytes; });
    if (emptiest == inventory.gpus.end()) return "there is no GPU to run its self-test on";
    try {
      run_self_test(host, *emptiest, cancellation);
      verdict = kPassed;
    } catch (const Unfit& unfit) {
      verdict = unfit.reason;
    } catch (const Error& error) {
      cancellation.throw_if_requested();
      return fmt::format("its self-test could not run: {}", error.what());
    }
    try {
      make_private_directory(cache_directory());
      replace_text(path, *verdict);
    } catch (const Error& error) {
      log::note(fmt::format("the self-test will run again next time: {}", error.what()));
    }
  }
  if (verdict == kPassed) return std::nullopt;
  return fmt::format("driver {} failed its self-test: {}", inventory.driver_version, *verdict);
}

std::optional<int> run_as_self_test_subject() {
  if (std::getenv(kSubjectVariable) == nullptr) return std::nullopt;
  // If ckpt dies, nobody would feed the agent, and the process could never end.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    return keep_pattern_until_asked() ? 0 : 1;
  } catch (const Error&) {
    return 1;
  }
}

}  // namespace ckpt
