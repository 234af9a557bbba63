#include "core/tracker/hooks/hooks.h"

#include <algorithm>

#include "core/tracker/driver.h"
#include "core/tracker/hooks/entry_points.h"

namespace ckpt::tracker {
namespace {

using Traffic = Gate::Traffic;

constexpr std::size_t kSuffixLength = 5;
constexpr std::uint64_t kPerThreadFlag = 2;

// From that version of CUDA on, the plain name means a function with other arguments. It is hooked
// under the name of its symbol.
struct Successor {
  std::string_view plain_name;
  int version;
  const char* symbol;
};
constexpr std::array<Successor, 4> kSuccessors = {{
    {"cuMemAdvise", 12020, "cuMemAdvise_v2"},
    {"cuMemPrefetchAsync", 12020, "cuMemPrefetchAsync_v2"},
    {"cuMulticastBindMem", 13010, "cuMulticastBindMem_v2"},
    {"cuMulticastBindAddr", 13010, "cuMulticastBindAddr_v2"},
}};

int proc_address(Call& call) {
  const int code = call.forward();
  void** function = call.argument<void**>(1);
  if (code != 0) return code;
  const char* known_as = call.argument<const char*>(0);
  for (const auto& [plain_name, version, symbol] : kSuccessors) {
    if (plain_name == known_as && call.argument<int>(2) >= version) known_as = symbol;
  }
  *function = stub_for_proc_address(*function, known_as, (call.registers[3] & kPerThreadFlag) != 0);
  return code;
}

template <std::size_t Index, Obstacle Kind>
int hand_out_range(Call& call) {
  return hooks::hand_out_range(call, Index, Kind);
}

template <auto Copy, std::size_t... Stream>
int copy(Call& call) {
  return Copy(call, {Stream...});
}

constexpr Hook same(std::string_view name, int (*answer)(Call&),
                    Traffic traffic = Traffic::kOther) {
  return {name, name, answer, traffic};
}

Shortage of_bytes(const Call& call) { return {.bytes = call.registers[1]}; }
Shortage of_rows(const Call& call) { return {.bytes = call.registers[2] * call.registers[3]}; }
Shortage of_context(const Call& call) { return {call.argument<int>(1)}; }
Shortage of_host(const Call& /*call*/) { return {Shortage::kHost}; }
Shortage of_handle(const Call& call) {
  if (call.argument<const Properties*>(2) == nullptr) return {Shortage::kHost};
  const auto& properties = *call.argument<const Properties*>(2);
  return {properties.location == kOnDevice ? properties.gpu : Shortage::kHost, call.registers[1]};
}

constexpr Hook taking(Shortage (*shortage)(const Call&), std::string_view symbol,
                      int (*answer)(Call&) = nullptr) {
  return {symbol, symbol.substr(0, symbol.find('_')), answer, Traffic::kOther, shortage};
}

// A job that is only being asked how it is, or is ending, makes no others.
constexpr std::array kQuietPrefixes = {
    "cuCtxGet",      "cuCtxPopCurrent",     "cuCtxPushCurrent", "cuCtxSetCurrent",
    "cuDevice",      "cuDriverGet",         "cuEventCreate",    "cuEventElapsedTime",
    "cuEventQuery",  "cuGetExportTable",    "cuGetProcAddress", "cuInit",
    "cuMemFree",     "cuMemGetInfo",        "cuStreamGet",      "cuStreamIsCapturing",
    "cuStreamQuery", "cuMemHostUnregister", "cuThreadExchange"};
constexpr std::array kQuietWords = {"Destroy", "Synchronize", "Unload"};

// Symbols without _v2 that are missing here take 32-bit pointers, which no 64-bit job uses.
constexpr std::array kHooks = {
    same("cuGetProcAddress", proc_address),
    same("cuGetProcAddress_v2", proc_address),

    taking(of_bytes, "cuMemAlloc_v2", hooks::allocate),
    Hook{"cuMemFree_v2", "cuMemFree", hooks::managed::free},
    same("cuMemFreeAsync", hooks::managed::free_later),
    Hook{"cuMemGetAddressRange_v2", "cuMemGetAddressRange", hooks::managed::address_range},
    same("cuPointerGetAttribute", hooks::managed::get_pointer_attribute),
    same("cuPointerGetAttributes", hooks::managed::get_pointer_attributes),
    same("cuPointerSetAttribute", hooks::set_pointer_attribute),
    same("cuCtxEnablePeerAccess", hooks::enable_peer_access),
    same("cuCtxDisablePeerAccess", hooks::disable_peer_access),
    same("cuDevicePrimaryCtxRelease", hooks::release_primary_context),
    same("cuDevicePrimaryCtxRelease_v2", hooks::release_primary_context),
    same("cuDevicePrimaryCtxReset", hooks::reset_primary_context),
    same("cuDevicePrimaryCtxReset_v2", hooks::reset_primary_context),
    same("cuCtxCreate", hooks::create_context),
    same("cuCtxCreate_v2", hooks::create_context),
    same("cuCtxCreate_v3", hooks::create_context),
    same("cuCtxCreate_v4", hooks::create_context),
    same("cuCtxDestroy", hooks::destroy_context),
    same("cuCtxDestroy_v2", hooks::destroy_context),
    Hook{"cuMemGetInfo_v2", "cuMemGetInfo", hooks::memory_info},
    taking(of_rows, "cuMemAllocPitch_v2", hooks::retry_without_shadows),
    taking(of_bytes, "cuMemAllocAsync", hooks::retry_without_shadows),
    taking(of_bytes, "cuMemAllocFromPoolAsync", hooks::retry_without_shadows),
    taking(of_context, "cuDevicePrimaryCtxRetain"),
    taking(of_host, "cuMemAllocHost_v2"),
    taking(of_host, "cuMemHostAlloc"),
    taking(of_host, "cuMemHostRegister_v2"),

    same("cuMemAllocManaged", hooks::managed::allocate),
    same("cuMemHostUnregister", hooks::managed::unpin),
    same("cuStreamAttachMemAsync", hooks::managed::attach),
    same("cuMemAdvise", hooks::managed::advise),
    same("cuMemAdvise_v2", hooks::managed::advise_v2),
    same("cuMemPrefetchAsync", hooks::managed::prefetch),
    same("cuMemPrefetchAsync_v2", hooks::managed::prefetch_v2),
    same("cuMemPrefetchBatchAsync", hooks::managed::prefetch_batch),
    same("cuMemDiscardAndPrefetchBatchAsync", hooks::managed::prefetch_batch),
    same("cuMemDiscardBatchAsync", hooks::managed::discard_batch),
    same("cuMemRangeGetAttribute", hooks::managed::get_range_attribute),
    same("cuMemRangeGetAttributes", hooks::managed::get_range_attributes),

    same("cuMemcpy", copy<hooks::copy>),
    same("cuMemcpyAsync", copy<hooks::copy, 3>),
    Hook{"cuMemcpyDtoD_v2", "cuMemcpyDtoD", copy<hooks::copy>},
    Hook{"cuMemcpyDtoDAsync_v2", "cuMemcpyDtoDAsync", copy<hooks::copy, 3>},
    Hook{"cuMemcpy2D_v2", "cuMemcpy2D", copy<hooks::copy_2d>},
    Hook{"cuMemcpy2DUnaligned_v2", "cuMemcpy2DUnaligned", copy<hooks::copy_2d>},
    Hook{"cuMemcpy2DAsync_v2", "cuMemcpy2DAsync", copy<hooks::copy_2d, 1>},
    Hook{"cuMemcpy3D_v2", "cuMemcpy3D", copy<hooks::copy_3d>},
    Hook{"cuMemcpy3DAsync_v2", "cuMemcpy3DAsync", copy<hooks::copy_3d, 1>},

    same("cuStreamBeginCapture", hooks::begin_capture, Traffic::kNewCapture),
    same("cuStreamBeginCapture_v2", hooks::begin_capture, Traffic::kNewCapture),
    same("cuStreamBeginCaptureToGraph", hooks::begin_capture, Traffic::kNewCapture),
    same("cuStreamEndCapture", hooks::end_capture),
    same("cuStreamDestroy", hooks::destroy_stream),
    same("cuStreamDestroy_v2", hooks::destroy_stream),

    taking(of_handle, "cuMemCreate", hooks::create),
    same("cuMemRelease", hooks::release),
    same("cuMemAddressReserve", hooks::reserve),
    same("cuMemAddressFree", hooks::unreserve),
    same("cuMemMap", hooks::map),
    same("cuMemUnmap", hooks::unmap),
    same("cuMemSetAccess", hooks::set_access),
    same("cuMemRetainAllocationHandle", hooks::retain_handle),
    same("cuMemGetAllocationPropertiesFromHandle", hooks::properties_of),
    same("cuMemExportToShareableHandle", hooks::export_handle),
    same("cuMemImportFromShareableHandle", hooks::import_handle),
    same("cuMemGetHandleForAddressRange", hand_out_range<1, Obstacle::kDmaBuffer>),
    same("cuMulticastCreate", hooks::create_multicast),
    same("cuMulticastBindMem", [](Call& call) { return hooks::bind_handle(call, 2); }),
    same("cuMulticastBindMem_v2", [](Call& call) { return hooks::bind_handle(call, 3); }),
    same("cuMulticastBindAddr", hand_out_range<2, Obstacle::kMulticast>),
    same("cuMulticastBindAddr_v2", hand_out_range<3, Obstacle::kMulticast>),

    same("cuIpcGetMemHandle", hooks::get_memory_handle),
    same("cuIpcOpenMemHandle", hooks::open_memory_handle),
    same("cuIpcOpenMemHandle_v2", hooks::open_memory_handle),
    same("cuIpcCloseMemHandle", hooks::close_memory_handle),
    same("cuIpcGetEventHandle", hooks::get_event_handle),
    same("cuIpcOpenEventHandle", hooks::open_event_handle),
    same("cuEventCreate", hooks::create_event),
    same("cuEventDestroy", hooks::destroy_event),
    same("cuEventDestroy_v2", hooks::destroy_event),
    same("cuEventRecord", hooks::record_event),
    same("cuEventRecordWithFlags", hooks::record_event),
    same("cuEventQuery", hooks::query_event),
    same("cuEventSynchronize", hooks::wait_for_event),
    same("cuStreamWaitEvent", hooks::have_stream_wait),

    same("cuLaunchKernel", nullptr, Traffic::kLaunch),
    same("cuLaunchKernelEx", nullptr, Traffic::kLaunch),
    same("cuLaunchCooperativeKernel", nullptr, Traffic::kLaunch),
    same("cuGraphLaunch", nullptr, Traffic::kLaunch),
};

const Hook* find(std::string_view name, std::string_view Hook::*key) {
  const auto* hook = std::ranges::find(kHooks, name, key);
  return hook != kHooks.end() ? hook : nullptr;
}

}  // namespace

bool is_per_thread_symbol(std::string_view symbol) {
  return symbol.ends_with("_ptsz") || symbol.ends_with("_ptds");
}

Traffic traffic_of(std::string_view name, const Hook* hook) {
  const bool is_quiet =
      std::ranges::any_of(kQuietPrefixes, [&](const char* one) { return name.starts_with(one); }) ||
      std::ranges::any_of(
          kQuietWords, [&](const char* one) { return name.find(one) != std::string_view::npos; });
  return is_quiet ? Traffic::kQuiet : hook != nullptr ? hook->traffic : Traffic::kOther;
}

const Hook* hook_for_symbol(std::string_view symbol) {
  if (is_per_thread_symbol(symbol)) symbol.remove_suffix(kSuffixLength);
  return find(symbol, &Hook::symbol);
}

const Hook* hook_for_plain_name(std::string_view name) { return find(name, &Hook::plain_name); }

}  // namespace ckpt::tracker
