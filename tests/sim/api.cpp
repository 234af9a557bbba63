// The simulated driver's functions, other than for checkpoints and sharing. Its error codes and
// pointer attributes are those of driver 580: tests/e2e/test_tracker.py holds both to the same
// answers.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "tests/sim/calls.h"
#include "tests/sim/preemption.h"
#include "tests/sim/sim_gpu.h"

namespace sim {
namespace {

constexpr int kRelaxed = 2;

std::array<int, 8> contexts{};
thread_local int capture_mode = 0;

template <typename Use>
int for_each_piece(Device& gpu, Address address, std::size_t bytes, int from_gpu, Use use) {
  for (std::size_t done = 0; done < bytes && gpu.fault == kOk;) {
    const std::span<char> piece = gpu.reach(address + done, from_gpu);
    const std::size_t size = std::min(piece.size(), bytes - done);
    use(piece.first(size), done);
    done += size;
  }
  return gpu.fault;
}

std::pair<Address, std::uint64_t> range_of(const Device& gpu, Address address) {
  const auto* entry = gpu.mapped.mapping_at(address);
  if (entry == nullptr) return gpu.plain_range(address);
  return {entry->first, entry->second.memory->bytes};
}

std::set<Address> synced_ranges;

}  // namespace

thread_local int* current = nullptr;

int gpu_of(const int* context) { return static_cast<int>(context - contexts.data()); }

int injected_failure(const std::string& name) {
  wait_while_held(name);
  if (!has("fail-" + name)) return kOk;
  const auto failure = static_cast<int>(number("fail-" + name));
  return ::unlink((directory() / ("fail-" + name)).c_str()) == 0 ? failure : kOk;
}

bool breaks_captures(Device& gpu, bool even_if_relaxed) {
  bool is_forbidden = false;
  for (auto& [stream, capture] : gpu.captures) {
    if (even_if_relaxed || (capture.is_global && capture_mode != kRelaxed))
      is_forbidden = capture.is_invalidated = true;
  }
  return is_forbidden;
}

int enqueue(void* stream, Device::Work work) {
  return in_context([&](Device& gpu) {
    if (gpu.captures.contains(stream)) {
      gpu.captures[stream].work.push_back(std::move(work));
    } else {
      gpu.enqueue(stream, std::move(work));
    }
    return gpu.fault;
  });
}

extern "C" {

int cuInit(unsigned /*flags*/) {
  std::ofstream(directory() / "calls", std::ios::app) << "cuInit\n";
  is_initialized = has("");
  return is_initialized ? kOk : kNoDevice;
}

int cuGetErrorName(int status, const char** name) {
  *name = status == kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_SIMULATED";
  return kOk;
}

// The versioned dlsym is glibc's own, whatever is preloaded.
int cuGetProcAddress_v2(const char* name, void** function, int version, std::uint64_t /*flags*/,
                        int* /*found*/) {
  const auto look_up = reinterpret_cast<decltype(&dlsym)>(
      ::dlvsym(::dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD), "dlsym", "GLIBC_2.34"));
  void* self = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = look_up(self, (name + std::string("_v2")).c_str());
  const std::string_view plain = name;
  const bool is_first =
      version < 12020 && (plain == "cuMemAdvise" || plain == "cuMemPrefetchAsync");
  if (*function == nullptr || is_first) *function = look_up(self, name);
  return *function != nullptr ? kOk : kNotFound;
}

int cuDeviceGetCount(int* count) {
  *count = static_cast<int>(gpu_count());
  return kOk;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*gpu*/) {
  constexpr int kComputeMode = 20;
  constexpr int kExclusiveProcess = 3;
  *value = 1;
  if (attribute == kComputeMode) *value = has("exclusive") ? kExclusiveProcess : 0;
  return kOk;
}

int cuDeviceGetUuid(std::array<std::uint8_t, 16>* uuid, int gpu) {
  *uuid = {};
  uuid->back() = static_cast<std::uint8_t>(uuid_of(device != nullptr ? device->places[gpu] : gpu));
  return kOk;
}

int cuDevicePrimaryCtxRetain(void** context, int gpu) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const int failure = device == nullptr ? injected_failure("cuDevicePrimaryCtxRetain") : 0)
    return failure;
  if (device == nullptr && free_bytes(gpu) < kContextBytes) return kOutOfMemory;
  if (device == nullptr) device = new Device(gpu);
  device->count_context(true);
  __atomic_add_fetch(&contexts.at(gpu), 1, __ATOMIC_SEQ_CST);
  *context = &contexts.at(gpu);
  return kOk;
}

int cuDevicePrimaryCtxRelease_v2(int gpu) {
  __atomic_sub_fetch(&contexts.at(gpu), 1, __ATOMIC_SEQ_CST);
  if (device != nullptr && contexts == decltype(contexts)()) device->count_context(false);
  return kOk;
}

int cuDevicePrimaryCtxReset_v2(int gpu) {
  return on_device([&](Device& all) {
    all.finish();
    all.captures.clear();
    all.pinned.clear();
    while (!all.managed.empty()) all.free(all.managed.begin()->first);
    all.plain_ranges.clear();
    all.plain_bytes = 0;
    std::filesystem::resize_file(memory_file(all.places[all.first_gpu], identity_of("self")), 0);
    contexts.at(gpu) = 0;
    return kOk;
  });
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned* /*flags*/, int* is_active) {
  if (static_cast<std::size_t>(gpu) >= contexts.size()) return kInvalidValue;
  *is_active = contexts.at(gpu) > 0 ? 1 : 0;
  return kOk;
}

int cuCtxSetCurrent(int* context) {
  current = context;
  return kOk;
}

int cuCtxGetCurrent(int** context) {
  *context = current;
  return kOk;
}

int cuCtxGetDevice(int* gpu) {
  if (current != nullptr) *gpu = gpu_of(current);
  return current != nullptr ? kOk : kInvalidContext;
}

int cuCtxSynchronize() {
  return in_context(
      [](Device& gpu) { return breaks_captures(gpu, true) ? kForbiddenInCapture : gpu.finish(); });
}

// Mapped memory is no concern of these, and cuMemAlloc's is open to every GPU here.
int cuCtxEnablePeerAccess(int* peer, unsigned /*flags*/) {
  return peer != current ? kOk : kInvalidValue;
}
int cuCtxDisablePeerAccess(int* /*peer*/) { return kOk; }

int cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return in_context([&](const Device& gpu) {
    *free = free_bytes(gpu.places[gpu_of(current)]);
    *total = total_bytes();
    return kOk;
  });
}

int cuMemAlloc_v2(Address* address, std::size_t bytes) {
  return in_context([&](Device& gpu) {
    return breaks_captures(gpu, false) ? kForbiddenInCapture : gpu.allocate(address, bytes);
  });
}

int cuMemFree_v2(Address address) {
  return in_context([&](Device& gpu) -> int {
    if (address == 0) return kOk;
    if (breaks_captures(gpu, false)) return kForbiddenInCapture;
    gpu.finish();
    return gpu.free(address) ? gpu.fault : kInvalidValue;
  });
}

int cuMemGetAddressRange_v2(Address* start, std::size_t* bytes, Address address) {
  return in_context([&](const Device& gpu) {
    std::tie(*start, *bytes) = range_of(gpu, address);
    return *bytes > 0 ? kOk : kNotFound;
  });
}

int cuMemGetAccess(std::uint64_t* flags, const void* /*place*/, Address address) {
  return on_device([&](const Device& gpu) {
    *flags = gpu.mapped.is_on_host(address) ? ckpt::tracker::kReadWrite : 0;
    return kOk;
  });
}

int cuPointerGetAttribute(void* value, int attribute, Address address) {
  return on_device([&](const Device& gpu) {
    const auto [start, bytes] = range_of(gpu, address);
    const bool is_on_host = gpu.mapped.is_on_host(address) || gpu.is_pinned(address);
    if (bytes == 0 && !is_on_host) return kInvalidValue;
    const auto* entry = gpu.mapped.mapping_at(address);
    const auto put = [value](auto answer) { std::memcpy(value, &answer, sizeof answer); };
    if (attribute == 1)
      put(entry != nullptr ? 0 : reinterpret_cast<Address>(&contexts.at(gpu.first_gpu)));
    if (attribute == 2) put(is_on_host ? 1U : 2U);
    if (attribute == 6) put(synced_ranges.contains(start) ? 1U : 0U);
    if (attribute == 7)
      put(entry != nullptr ? reinterpret_cast<Address>(entry->second.memory.get()) : start);
    if (attribute == 8) put(0U);
    if (attribute == 11) put(start);
    if (attribute == 12) put(bytes);
    if (attribute == 14) put(entry != nullptr ? entry->second.memory->properties.handle_types : 0);
    return kOk;
  });
}

int cuPointerGetAttributes(unsigned count, const int* attributes, void** values, Address address) {
  for (unsigned i = 0; i < count; ++i) cuPointerGetAttribute(values[i], attributes[i], address);
  return kOk;
}

int cuPointerSetAttribute(const void* /*value*/, int /*attribute*/, Address address) {
  return on_device([&](const Device& gpu) {
    synced_ranges.insert(gpu.plain_range(address).first);
    return gpu.mapped.mapping_at(address) != nullptr ? kNotSupported : kOk;
  });
}

int cuMemAddressReserve(Address* address, std::size_t bytes, std::size_t /*alignment*/,
                        Address wish, std::uint64_t /*flags*/) {
  return on_device([&](Device& gpu) { return gpu.mapped.reserve(address, bytes, wish); });
}

int cuMemAddressFree(Address address, std::size_t bytes) {
  return on_device([&](Device& gpu) { return gpu.mapped.unreserve(address, bytes); });
}

int cuMemCreate(Handle* handle, std::size_t bytes, const Properties* properties,
                std::uint64_t /*flags*/) {
  if (const int failure = injected_failure("cuMemCreate")) return failure;
  return on_device([&](Device& gpu) {
    return gpu.mapped.create(handle, bytes, *properties, gpu.places.at(properties->gpu));
  });
}

int cuMemRelease(Handle handle) {
  return on_device([&](Device& gpu) { return gpu.mapped.release(handle); });
}

int cuMemMap(Address address, std::size_t bytes, std::size_t offset, Handle handle,
             std::uint64_t /*flags*/) {
  if (const int failure = injected_failure("cuMemMap")) return failure;
  return on_device([&](Device& gpu) { return gpu.mapped.map(address, bytes, offset, handle); });
}

int cuMemUnmap(Address address, std::size_t bytes) {
  if (const int failure = injected_failure("cuMemUnmap")) return failure;
  return on_device([&](Device& gpu) { return gpu.mapped.unmap(address, bytes); });
}

int cuMemSetAccess(Address address, std::size_t bytes, const Access* access, std::size_t count) {
  if (const int failure = injected_failure("cuMemSetAccess")) return failure;
  return on_device([&](Device& gpu) {
    return gpu.mapped.set_access(address, bytes, {access, count});
  });
}

int cuMemRetainAllocationHandle(Handle* handle, Address address) {
  return on_device([&](Device& gpu) {
    const auto* entry = gpu.mapped.mapping_at(address);
    if (entry != nullptr) *handle = gpu.mapped.add_handle(entry->second.memory);
    return entry != nullptr ? kOk : kInvalidValue;
  });
}

int cuMemGetAllocationPropertiesFromHandle(Properties* properties, Handle handle) {
  return on_device([&](const Device& gpu) {
    const Physical* memory = gpu.mapped.find(handle);
    if (memory != nullptr) *properties = memory->properties;
    return memory != nullptr ? kOk : kInvalidValue;
  });
}

int cuMemHostRegister_v2(Address address, std::size_t bytes, unsigned /*flags*/) {
  if (const int failure = injected_failure("cuMemHostRegister")) return failure;
  return in_context(
      [&](Device& gpu) { return gpu.pinned.emplace(address, bytes).second ? kOk : kInvalidValue; });
}

int cuMemHostUnregister(Address address) {
  return in_context(
      [&](Device& gpu) { return gpu.pinned.erase(address) > 0 ? kOk : kInvalidValue; });
}

int cuMemHostGetDevicePointer_v2(Address* on_gpu, Address address, unsigned /*flags*/) {
  *on_gpu = has("pinned-elsewhere") ? address + Device::kPlainBase : address;
  return in_context(
      [&](const Device& gpu) { return gpu.pinned.contains(address) ? kOk : kInvalidValue; });
}

int cuMemcpyHtoD_v2(Address to, const char* from, std::size_t bytes) {
  return in_context([&](Device& gpu) {
    gpu.finish();
    return for_each_piece(gpu, to, bytes, gpu_of(current),
                          [&](std::span<char> piece, std::size_t at) {
                            std::copy_n(from + at, piece.size(), piece.begin());
                          });
  });
}

int cuMemcpyDtoH_v2(char* to, Address from, std::size_t bytes) {
  return in_context([&](Device& gpu) {
    gpu.finish();
    return for_each_piece(
        gpu, from, bytes, gpu_of(current),
        [&](std::span<char> piece, std::size_t at) { std::ranges::copy(piece, to + at); });
  });
}

int cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t bytes, void* stream) {
  return enqueue(stream, {[=, gpu = gpu_of(current)] { device->copy(to, from, bytes, gpu, gpu); }});
}

// Only to pinned memory.
int cuMemcpyDtoHAsync_v2(Address to, Address from, std::size_t bytes, void* stream) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
}

int cuMemcpy(Address to, Address from, std::size_t bytes) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, nullptr);
}

int cuMemcpyPeerAsync(Address to, const int* to_context, Address from, const int* from_context,
                      std::size_t bytes, void* stream) {
  return enqueue(
      stream, {[=] { device->copy(to, from, bytes, gpu_of(to_context), gpu_of(from_context)); }});
}

int cuMemcpy3DPeerAsync(const ckpt::tracker::Copy3d* box, void* stream) {
  int status = kOk;
  for (std::size_t row = 0; row < box->depth * box->height; ++row) {
    const auto start = [&](const ckpt::tracker::Copy3d::Side& side) {
      const std::size_t y = (side.z + row / box->height) * side.height + side.y + row % box->height;
      return side.address + y * side.pitch + side.x;
    };
    const auto context = [](const ckpt::tracker::Copy3d::Side& side) {
      return side.context != nullptr ? static_cast<int*>(side.context) : current;
    };
    status = cuMemcpyPeerAsync(start(box->to), context(box->to), start(box->from),
                               context(box->from), box->width, stream);
  }
  return status;
}

int cuMemcpy3DAsync_v2(const ckpt::tracker::Copy3d* box, void* stream) {
  return cuMemcpy3DPeerAsync(box, stream);
}

int cuMemcpyHtoDAsync_v2(Address to, const char* from, std::size_t bytes, void* stream) {
  // Pinned memory is read only when the copy runs.
  const auto source = reinterpret_cast<Address>(from);
  if (device != nullptr && on_device([&](const Device& gpu) { return gpu.is_pinned(source); }) != 0)
    return cuMemcpyDtoDAsync_v2(to, source, bytes, stream);
  const std::vector<char> copy(from, from + bytes);
  const auto orders = preemption::queue_copy(to, copy);
  return enqueue(stream, {[=, gpu = gpu_of(current)] {
                   if (preemption::carry_out(orders))
                     std::ranges::copy(copy, device->reach(to, gpu).begin());
                 }});
}

// As if from a later driver: the tracker exports no such symbol.
int cuMemsetFromTheFuture(Address to, unsigned word) {
  return cuMemcpyHtoD_v2(to, reinterpret_cast<const char*>(&word), sizeof word);
}

int cuMemsetD32Async(Address to, unsigned word, std::size_t count, void* stream) {
  return enqueue(
      stream, {[=, gpu = gpu_of(current)] {
        for_each_piece(*device, to, count * 4, gpu, [&](std::span<char> piece, std::size_t /*at*/) {
          std::fill_n(reinterpret_cast<unsigned*>(piece.data()), piece.size() / 4, word);
        });
      }});
}

// A module is its text, and a kernel its name.
int cuModuleLoadData(const char** module, const char* text) {
  *module = text;
  if (const int failure = injected_failure("cuModuleLoadData")) return failure;
  return in_context([text](Device& gpu) {
    if (std::strstr(text, ".attribute(.managed)") != nullptr) gpu.has_managed_variable = true;
    return free_bytes(gpu.places[gpu_of(current)]) < (2U << 20U) ? kOutOfMemory : kOk;
  });
}

int cuModuleGetFunction(const char** kernel, const char* module, const char* name) {
  *kernel = name;
  return std::strstr(module, (".entry " + std::string(name) + "(").c_str()) != nullptr ? kOk
                                                                                       : kNotFound;
}

int cuLaunchKernel(const char* kernel, unsigned /*x*/, unsigned /*y*/, unsigned /*z*/,
                   unsigned /*threads_x*/, unsigned /*threads_y*/, unsigned /*threads_z*/,
                   unsigned /*shared_bytes*/, void* stream, void** arguments, void** /*extra*/) {
  if (const int failure = injected_failure(kernel)) return failure;
  int status = kOk;
  for (Device::Work& work : kernel_twin(kernel, arguments, gpu_of(current)))
    status = enqueue(stream, std::move(work));
  return status;
}

// An event is the number of the last work before it.
int cuEventCreate(std::uint64_t** event, unsigned /*flags*/) {
  *event = new std::uint64_t();
  return kOk;
}

int cuEventDestroy_v2(const std::uint64_t* event) {
  delete event;
  return kOk;
}

int cuEventRecord(std::uint64_t* event, void* /*stream*/) {
  return on_device([&](const Device& gpu) {
    *event = gpu.last_work;
    return kOk;
  });
}

int cuCtxRecordEvent(int* /*context*/, std::uint64_t* event) {
  return on_device([&](Device& gpu) {
    *event = gpu.last_work;
    return breaks_captures(gpu, true) ? kForbiddenInCapture : kOk;
  });
}

int cuEventQuery(const std::uint64_t* event) {
  return on_device([&](Device& gpu) { return gpu.run_up_to(*event) ? kOk : kNotReady; });
}

int cuEventSynchronize(const std::uint64_t* /*event*/) {
  return on_device([](Device& gpu) { return gpu.finish(); });
}

int cuStreamWaitEvent(void* stream, const std::uint64_t* event, unsigned /*flags*/) {
  return enqueue(stream, {[] {}, [number = *event] { return device->has_run(number); }});
}

int cuStreamCreate(char** stream, unsigned /*flags*/) {
  *stream = new char;
  return kOk;
}

int cuStreamDestroy_v2(const char* stream) {
  delete stream;
  return kOk;
}

int cuStreamSynchronize(void* /*stream*/) {
  return in_context([](Device& gpu) { return gpu.finish(); });
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kOk;
}

int cuStreamBeginCapture_v2(void* stream, int mode) {
  return in_context([&](Device& gpu) {
    return gpu.captures.emplace(stream, Device::Capture{mode == 0}).second ? kOk : kIllegalState;
  });
}

int cuStreamIsCapturing(void* stream, int* status) {
  return in_context([&](const Device& gpu) {
    *status = gpu.captures.contains(stream) ? 1 : 0;
    return kOk;
  });
}

// A graph, instantiated or not, is its work.
using Graph = std::vector<Device::Work>;

int cuStreamEndCapture(void* stream, Graph** graph) {
  return in_context([&](Device& gpu) {
    const auto capture = gpu.captures.extract(stream);
    if (capture.empty()) return kIllegalState;
    if (capture.mapped().is_invalidated) return kCaptureInvalidated;
    *graph = new Graph(capture.mapped().work);
    return kOk;
  });
}

int cuGraphInstantiateWithFlags(Graph** instance, const Graph* graph, std::uint64_t /*flags*/) {
  *instance = new Graph(*graph);
  return kOk;
}

int cuGraphLaunch(const Graph* instance, void* stream) {
  int status = kOk;
  for (const Device::Work& work : *instance) status = enqueue(stream, work);
  return status;
}

int cuGraphDestroy(const Graph* graph) {
  delete graph;
  return kOk;
}

int cuGraphExecDestroy(const Graph* instance) { return cuGraphDestroy(instance); }
}

}  // namespace sim
