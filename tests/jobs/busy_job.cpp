// A job whose threads never stop launching, copying, allocating, freeing and capturing graphs. Each
// reaches the driver in another way, and checks after every round that no work was lost or
// repeated. It prints "PID ready on the GPU", and answers SIGUSR1 with "PID check passed" once
// every thread has finished another round.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "core/tracker/driver.h"

using ckpt::tracker::Access;
using ckpt::tracker::Address;
using ckpt::tracker::Handle;
using ckpt::tracker::Properties;

// clang-format off
#define FUNCTIONS(X)                                                                      \
  X(cuInit) X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) X(cuStreamCreate)              \
  X(cuStreamSynchronize) X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel)     \
  X(cuMemAlloc_v2) X(cuMemFree_v2) X(cuMemsetD32Async) X(cuMemcpyDtoDAsync_v2)            \
  X(cuMemcpyDtoH_v2) X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemCreate)            \
  X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) X(cuStreamBeginCapture_v2)  \
  X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuGraphDestroy) \
  X(cuGraphExecDestroy)
// clang-format on
#define DECLARE(name) extern "C" int name();
FUNCTIONS(DECLARE)
extern "C" int cuGetProcAddress_v2(const char*, void**, int, std::uint64_t, int*);

namespace {

constexpr std::uint64_t kMiB = 1U << 20U;
constexpr std::uint32_t kWords = 2 * kMiB / 4;
constexpr std::uint64_t kBytes = std::uint64_t{kWords} * 4;
constexpr const char* kModule = R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry add_one(.param .u64 words, .param .u32 count) {
  .reg .u32 i, value;
  .reg .u64 at;
  mov.u32 i, %ctaid.x;
  mov.u32 value, %tid.x;
  mad.lo.u32 i, i, 256, value;
  ld.param.u64 at, [words];
  mad.wide.u32 at, i, 4, at;
  ld.global.u32 value, [at];
  add.u32 value, value, 1;
  st.global.u32 [at], value;
})";

enum class Way { kLinked, kDlsym, kProcAddress };

void say(const std::string& line) { ::dprintf(STDOUT_FILENO, "%d %s\n", ::getpid(), line.c_str()); }

[[noreturn]] void fail(const std::string& what) {
  say("check FAILED " + what);
  std::_Exit(1);
}

class Function {
 public:
  Function(Way way, std::string name, int (*linked)()) : name_(std::move(name)) {
    address_ = reinterpret_cast<void*>(linked);
    if (way == Way::kDlsym) address_ = ::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), name_.c_str());
    if (way == Way::kProcAddress)
      cuGetProcAddress_v2(name_.substr(0, name_.find('_')).c_str(), &address_, 12000, 0, nullptr);
  }

  template <typename... Arguments>
  void operator()(Arguments... arguments) const {
    if (const int code = reinterpret_cast<int (*)(Arguments...)>(address_)(arguments...))
      fail(name_ + " " + std::to_string(code));
  }

 private:
  std::string name_;
  void* address_ = nullptr;
};

class Worker {
 public:
  explicit Worker(Way way) : way_(way), random_(static_cast<unsigned>(way)) {}

  [[noreturn]] void run() {
    void* context = nullptr;
    void* module = nullptr;
    cuInit(0U);
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    cuStreamCreate(&stream_, 1U);
    cuModuleLoadData(&module, kModule);
    cuModuleGetFunction(&kernel_, module, "add_one");
    cuMemAlloc_v2(&counters_, kBytes);
    cuMemsetD32Async(counters_, count_, std::size_t{kWords}, stream_);
    for (;; ++rounds) {
      move_to_new_memory();
      pass_through_mapped_memory();
      if (way_ == Way::kProcAddress) count_in_a_graph();
      check();
    }
  }

  std::atomic<std::uint64_t> rounds = 0;

 private:
  void launch(Address words) {
    std::uint32_t count = kWords;
    std::array<void*, 2> arguments = {&words, &count};
    cuLaunchKernel(kernel_, kWords / 256, 1U, 1U, 256U, 1U, 1U, 0U, stream_, arguments.data(),
                   nullptr);
    ++count_;
  }

  // It leaves the wait for the copy to cuMemFree.
  void move_to_new_memory() {
    Address fresh = 0;
    cuMemAlloc_v2(&fresh, kBytes + random_() % (6 * kMiB));
    launch(counters_);
    cuMemcpyDtoDAsync_v2(fresh, counters_, kBytes, stream_);
    cuMemFree_v2(counters_);
    launch(counters_ = fresh);
  }

  void pass_through_mapped_memory() {
    const Properties properties;
    const Access access;
    Address address = 0;
    Handle handle = 0;
    cuMemAddressReserve(&address, kBytes, 0UL, 0UL, 0UL);
    cuMemCreate(&handle, kBytes, &properties, 0UL);
    cuMemMap(address, kBytes, 0UL, handle, 0UL);
    cuMemSetAccess(address, kBytes, &access, 1UL);
    cuMemcpyDtoDAsync_v2(address, counters_, kBytes, stream_);
    launch(address);
    cuMemcpyDtoDAsync_v2(counters_, address, kBytes, stream_);
    cuStreamSynchronize(stream_);
    cuMemUnmap(address, kBytes);
    cuMemRelease(handle);
    cuMemAddressFree(address, kBytes);
  }

  void count_in_a_graph() {
    constexpr int kRelaxed = 2;
    void* graph = nullptr;
    void* instance = nullptr;
    cuStreamBeginCapture_v2(stream_, kRelaxed);
    for (int i = 0; i < 3; ++i) launch(counters_);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    cuStreamEndCapture(stream_, &graph);
    cuGraphInstantiateWithFlags(&instance, graph, 0UL);
    cuGraphLaunch(instance, stream_);
    cuStreamSynchronize(stream_);
    cuGraphExecDestroy(instance);
    cuGraphDestroy(graph);
  }

  void check() {
    cuMemcpyDtoH_v2(found_.data(), counters_, kBytes);
    if (std::ranges::count(found_, count_) != kWords) fail("a counter is wrong");
  }

  const Way way_;
#define FIND(name) const Function name{way_, #name, ::name};
  FUNCTIONS(FIND)
  std::minstd_rand random_;
  void* stream_ = nullptr;
  void* kernel_ = nullptr;
  Address counters_ = 0;
  std::uint32_t count_ = static_cast<std::uint32_t>(way_) << 28U;
  std::vector<std::uint32_t> found_ = std::vector<std::uint32_t>(kWords);
};

void wait_for_a_round(std::vector<Worker*>& workers) {
  for (const Worker* worker : workers) {
    for (const std::uint64_t seen = worker->rounds; worker->rounds < seen + 2;) ::usleep(1000);
  }
}

}  // namespace

int main() {
  sigset_t asked;
  sigemptyset(&asked);
  sigaddset(&asked, SIGUSR1);
  ::sigprocmask(SIG_BLOCK, &asked, nullptr);
  std::vector<Worker*> workers;
  for (const Way way : {Way::kLinked, Way::kDlsym, Way::kProcAddress}) {
    std::thread(&Worker::run, workers.emplace_back(new Worker(way))).detach();
    wait_for_a_round(workers);
  }
  say("ready on the GPU");
  for (int number = 0; ::sigwait(&asked, &number) == 0; say("check passed"))
    wait_for_a_round(workers);
}
