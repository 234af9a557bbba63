#include "core/tracker/hooks.h"

#include <algorithm>

#include "core/tracker/entry_points.h"

namespace ckpt::tracker {
namespace {

int proc_address(Call& call) {
  const int code = call.forward();
  void** function = call.argument<void**>(1);
  if (code != 0) return code;
  const std::string_view name = call.argument<const char*>(0);
  // From 13.1 these take one more argument, and so are hooked under the names of their symbols.
  const bool is_second = call.argument<int>(2) >= 13010;
  const char* known_as = is_second && name == "cuMulticastBindMem"    ? "cuMulticastBindMem_v2"
                         : is_second && name == "cuMulticastBindAddr" ? "cuMulticastBindAddr_v2"
                                                                      : name.data();
  *function = stub_for_proc_address(*function, known_as);
  return code;
}

constexpr Hook same(std::string_view name, int (*answer)(Call&), bool begins_capture = false) {
  return {name, name, answer, begins_capture};
}

// Symbols without _v2 that are missing here take 32-bit pointers, which no 64-bit job uses.
constexpr std::array kHooks = {
    same("cuGetProcAddress", proc_address),
    same("cuGetProcAddress_v2", proc_address),

    Hook{"cuMemAlloc_v2", "cuMemAlloc", hooks::allocate},
    Hook{"cuMemFree_v2", "cuMemFree", hooks::free},
    same("cuMemFreeAsync", hooks::free_later),
    Hook{"cuMemGetAddressRange_v2", "cuMemGetAddressRange", hooks::address_range},
    same("cuPointerGetAttribute", hooks::get_pointer_attribute),
    same("cuPointerGetAttributes", hooks::get_pointer_attributes),
    same("cuPointerSetAttribute", hooks::set_pointer_attribute),
    same("cuIpcGetMemHandle", hooks::ipc_handle),
    same("cuCtxEnablePeerAccess", hooks::enable_peer_access),
    same("cuCtxDisablePeerAccess", hooks::disable_peer_access),
    same("cuDevicePrimaryCtxRelease", hooks::release_primary_context),
    same("cuDevicePrimaryCtxRelease_v2", hooks::release_primary_context),
    same("cuDevicePrimaryCtxReset", hooks::reset_primary_context),
    same("cuDevicePrimaryCtxReset_v2", hooks::reset_primary_context),
    same("cuCtxDestroy", hooks::destroy_context),
    same("cuCtxDestroy_v2", hooks::destroy_context),
    Hook{"cuMemGetInfo_v2", "cuMemGetInfo", hooks::memory_info},
    Hook{"cuMemAllocPitch_v2", "cuMemAllocPitch", hooks::retry_without_shadows},
    same("cuMemAllocAsync", hooks::retry_without_shadows),
    same("cuMemAllocFromPoolAsync", hooks::retry_without_shadows),

    same("cuStreamBeginCapture", hooks::begin_capture, true),
    same("cuStreamBeginCapture_v2", hooks::begin_capture, true),
    same("cuStreamBeginCaptureToGraph", hooks::begin_capture, true),
    same("cuStreamEndCapture", hooks::end_capture),
    same("cuStreamDestroy", hooks::destroy_stream),
    same("cuStreamDestroy_v2", hooks::destroy_stream),

    same("cuMemCreate", hooks::create),
    same("cuMemRelease", hooks::release),
    same("cuMemMap", hooks::map),
    same("cuMemUnmap", hooks::unmap),
    same("cuMemSetAccess", hooks::set_access),
    same("cuMemRetainAllocationHandle", hooks::retain_handle),
    same("cuMemGetAllocationPropertiesFromHandle", hooks::properties_of),
    same("cuMemExportToShareableHandle", hooks::export_handle),
    same("cuMemGetHandleForAddressRange", [](Call& call) { return hooks::share_range(call, 1); }),
    same("cuMulticastBindMem", [](Call& call) { return hooks::share_handle(call, 2); }),
    same("cuMulticastBindMem_v2", [](Call& call) { return hooks::share_handle(call, 3); }),
    same("cuMulticastBindAddr", [](Call& call) { return hooks::share_range(call, 2); }),
    same("cuMulticastBindAddr_v2", [](Call& call) { return hooks::share_range(call, 3); }),
};

const Hook* find(std::string_view name, std::string_view Hook::*key) {
  const auto* hook = std::ranges::find(kHooks, name, key);
  return hook != kHooks.end() ? hook : nullptr;
}

}  // namespace

const Hook* hook_for_symbol(std::string_view symbol) {
  constexpr std::string_view kPerThread = "_ptsz";
  if (symbol.ends_with(kPerThread)) symbol.remove_suffix(kPerThread.size());
  return find(symbol, &Hook::symbol);
}

const Hook* hook_for_plain_name(std::string_view name) { return find(name, &Hook::plain_name); }

}  // namespace ckpt::tracker
