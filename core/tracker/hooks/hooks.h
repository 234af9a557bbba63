#pragma once

#include <optional>

#include "core/tracker/hooks/call.h"
#include "core/tracker/protocol.h"

// The driver's functions that the tracker answers itself, so that its memory looks to the job like
// the driver's own.
namespace ckpt::tracker {

/// Null for a function that only passes the gate.
const Hook* hook_for_symbol(std::string_view symbol);
const Hook* hook_for_plain_name(std::string_view name);
bool is_per_thread_symbol(std::string_view symbol);
/// Takes either kind of name.
Gate::Traffic traffic_of(std::string_view name, const Hook* hook);

namespace hooks {

// block_hooks.cpp: what cuMemAlloc gives.
int allocate(Call& call);
int free(Call& call);
/// The memory goes at the next free, or when an allocation needs it.
int free_later(Call& call);
int address_range(Call& call);
int get_pointer_attribute(Call& call);
int get_pointer_attributes(Call& call);
int set_pointer_attribute(Call& call);
int enable_peer_access(Call& call);
int disable_peer_access(Call& call);
int release_primary_context(Call& call);
int reset_primary_context(Call& call);
int create_context(Call& call);
int destroy_context(Call& call);
int memory_info(Call& call);
/// The error that an allocation or a free would get from the driver now, or 0.
int refusal_during_capture();
/// For a call that takes GPU memory: a save's shadows must not make it fail.
int retry_without_shadows(Call& call);
int begin_capture(Call& call);
int end_capture(Call& call);
int destroy_stream(Call& call);

// copy_hooks.cpp: copies between GPUs without peer access. `stream` is that argument's index.
int copy(Call& call, std::optional<std::size_t> stream);
int copy_2d(Call& call, std::optional<std::size_t> stream);
int copy_3d(Call& call, std::optional<std::size_t> stream);

// virtual_memory_hooks.cpp: the job's own handles and mappings.
int create(Call& call);
int release(Call& call);
int reserve(Call& call);
int unreserve(Call& call);
int map(Call& call);
int unmap(Call& call);
int set_access(Call& call);
int retain_handle(Call& call);
int properties_of(Call& call);
int export_handle(Call& call);
int import_handle(Call& call);
int create_multicast(Call& call);
/// For calls that let something else refer to the memory of the handle or range at that argument.
int bind_handle(Call& call, std::size_t index);
int hand_out_range(Call& call, std::size_t index, Obstacle obstacle);

// ipc_hooks.cpp: CUDA IPC, which the driver does not offer for mapped memory.
int get_memory_handle(Call& call);
int open_memory_handle(Call& call);
int close_memory_handle(Call& call);

// event_hooks.cpp: events between processes.
int create_event(Call& call);
int destroy_event(Call& call);
int get_event_handle(Call& call);
int open_event_handle(Call& call);
int record_event(Call& call);
int query_event(Call& call);
int wait_for_event(Call& call);
int have_stream_wait(Call& call);

namespace managed {

// managed_hooks.cpp: what cuMemAllocManaged gives. Other memory goes on to the hooks above.
int allocate(Call& call);
int free(Call& call);
/// Frees managed memory at once all the same.
int free_later(Call& call);
/// The job did not pin it, and so must not unpin it.
int unpin(Call& call);
int address_range(Call& call);
int get_pointer_attribute(Call& call);
int get_pointer_attributes(Call& call);
/// Every stream and the CPU can always reach it, so this only checks its arguments.
int attach(Call& call);

// advice_hooks.cpp: where the job would like that memory to be.
int advise(Call& call);
int advise_v2(Call& call);
int prefetch(Call& call);
int prefetch_v2(Call& call);
int prefetch_batch(Call& call);
int discard_batch(Call& call);
int get_range_attribute(Call& call);
int get_range_attributes(Call& call);

}  // namespace managed
}  // namespace hooks
}  // namespace ckpt::tracker
