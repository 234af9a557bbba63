#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

// The part of the CUDA driver's API that the tracker itself calls. The layouts and numbers are
// those of cuda.h.
namespace ckpt::tracker {

/// True if something failed.
struct [[nodiscard]] Failure {
  int code = 0;
  const char* call = "";

  explicit operator bool() const { return code != 0; }
  /// For undoing, where there is nothing more to be done about a failure.
  void ignore() const {}
};

#define CKPT_TRY(step) \
  if (const Failure failure = (step)) return failure

using Address = std::uint64_t;
using Handle = std::uint64_t;

inline constexpr int kInvalidValue = 1;
inline constexpr int kOutOfMemory = 2;
inline constexpr int kInvalidDevice = 101;
inline constexpr int kInvalidContext = 201;
inline constexpr int kOperatingSystem = 304;
inline constexpr int kInvalidHandle = 400;
inline constexpr int kNotFound = 500;
inline constexpr int kNotReady = 600;
inline constexpr int kNotSupported = 801;

inline constexpr int kOnDevice = 1;
inline constexpr int kReadWrite = 3;
inline constexpr int kPosixDescriptor = 1;
inline constexpr int kRelaxedCapture = 2;
inline constexpr unsigned kForEveryGpu = 3;  ///< Pinned memory that is portable, and mapped.
inline constexpr std::uintptr_t kPerThreadStream = 2;

inline constexpr int kDeviceMemory = 2;
inline constexpr int kUnifiedMemory = 4;
inline constexpr unsigned kAttachGlobal = 1;
inline constexpr unsigned kAttachHost = 2;
inline constexpr unsigned kAttachSingle = 4;

enum PointerAttribute : int {
  kContextAttribute = 1,
  kMemoryTypeAttribute = 2,
  kSyncMemopsAttribute = 6,
  kBufferIdAttribute = 7,
  kIsManagedAttribute = 8,
  kIsIpcCapableAttribute = 10,
  kRangeStartAttribute = 11,
  kRangeSizeAttribute = 12,
  kHandleTypesAttribute = 14,
};

struct Access {
  int location = kOnDevice;
  int gpu = 0;
  int flags = kReadWrite;
};

struct Properties {
  int type = 1;  ///< Pinned.
  int handle_types = 0;
  int location = kOnDevice;
  int gpu = 0;
  void* windows_only = nullptr;
  std::uint8_t compression = 0;
  std::uint8_t is_rdma_capable = 0;
  std::uint16_t usage = 0;
  std::uint32_t reserved = 0;
};

/// CUDA_MEMCPY3D_PEER, and CUDA_MEMCPY3D, in which the contexts are null.
struct Copy3d {
  struct Side {
    std::size_t x, y, z, level;
    int memory_type;
    void* host;
    Address address;
    void* array;
    void* context;
    std::size_t pitch, height;
  } from, to;
  std::size_t width, height, depth;
};
static_assert(sizeof(Access) == 12 && sizeof(Properties) == 32 && sizeof(Copy3d) == 200);

inline constexpr unsigned kUntimedEvent = 2;

/// glibc's dlsym, and not the tracker's.
using Dlsym = void* (*)(void*, const char*);
Dlsym real_dlsym();
/// glibc's own function, whatever is preloaded. Null if it has none of that name.
void* libc_symbol(std::string_view name);
/// The driver's own function, if the driver is loaded and has it.
void* driver_symbol(const char* name);

template <typename... Arguments>
struct Function {
  explicit Function(const char* symbol) : name(symbol), address(driver_symbol(symbol)) {}

  Failure operator()(Arguments... arguments) const {
    if (address == nullptr) return {kNotFound, name};
    return {reinterpret_cast<int (*)(Arguments...)>(address)(arguments...), name};
  }

  const char* name;
  void* address;
};

struct Driver {
  using Size = std::size_t;
  using Flags = unsigned long long;

  Function<void**> current_context{"cuCtxGetCurrent"};
  Function<void*> set_context{"cuCtxSetCurrent"};
  Function<int*> current_gpu{"cuCtxGetDevice"};
  Function<> wait_for_context{"cuCtxSynchronize"};
  Function<int, unsigned*, int*> primary_state{"cuDevicePrimaryCtxGetState"};
  Function<void**, int> retain_primary{"cuDevicePrimaryCtxRetain"};
  Function<int> release_primary{"cuDevicePrimaryCtxRelease_v2"};
  Function<int*> gpu_count{"cuDeviceGetCount"};
  Function<int*, int, int> gpu_attribute{"cuDeviceGetAttribute"};
  Function<void*, int> gpu_uuid{"cuDeviceGetUuid"};
  Function<Size*, Size*> memory_info{"cuMemGetInfo_v2"};

  Function<Address*, Size> allocate{"cuMemAlloc_v2"};
  Function<Address> free{"cuMemFree_v2"};
  Function<Address*, Size, Size, Address, Flags> reserve{"cuMemAddressReserve"};
  Function<Address, Size> unreserve{"cuMemAddressFree"};
  Function<Handle*, Size, const Properties*, Flags> create{"cuMemCreate"};
  Function<Handle> release{"cuMemRelease"};
  Function<Address, Size, Size, Handle, Flags> map{"cuMemMap"};
  Function<Address, Size> unmap{"cuMemUnmap"};
  Function<Address, Size, const Access*, Size> set_access{"cuMemSetAccess"};
  Function<int*, Handle, int, Flags> export_handle{"cuMemExportToShareableHandle"};
  Function<Handle*, std::intptr_t, int> import_handle{"cuMemImportFromShareableHandle"};
  Function<void*, Size, unsigned> pin{"cuMemHostRegister_v2"};
  Function<void*> unpin{"cuMemHostUnregister"};
  Function<Address*, void*, unsigned> pinned_address{"cuMemHostGetDevicePointer_v2"};

  Function<void**, const void*> load_module{"cuModuleLoadData"};
  Function<void**, void*, const char*> find_kernel{"cuModuleGetFunction"};
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
           void**, void**>
      launch{"cuLaunchKernel"};
  Function<Address, Address, Size, void*> copy{"cuMemcpyDtoDAsync_v2"};
  Function<Address, const void*, Size, void*> copy_in{"cuMemcpyHtoDAsync_v2"};
  Function<void*, Address, Size> copy_out{"cuMemcpyDtoH_v2"};
  Function<void*, Address, Size, void*> queue_copy_out{"cuMemcpyDtoHAsync_v2"};
  Function<const Copy3d*, void*> copy_box{"cuMemcpy3DAsync_v2"};
  Function<Address, void*, Address, void*, Size, void*> copy_between{"cuMemcpyPeerAsync"};
  Function<const Copy3d*, void*> copy_box_between{"cuMemcpy3DPeerAsync"};
  Function<void*, int, Address> pointer_attribute{"cuPointerGetAttribute"};
  Function<Address, unsigned, Size, void*> fill_words{"cuMemsetD32Async"};
  Function<void**, unsigned> create_stream{"cuStreamCreate"};
  Function<void*> destroy_stream{"cuStreamDestroy_v2"};
  Function<void*> wait_for_stream{"cuStreamSynchronize"};
  Function<void*, int*> capture_status{"cuStreamIsCapturing"};
  Function<void*, Address, std::uint32_t, unsigned> write_word{"cuStreamWriteValue32_v2"};
  Function<void*, Address, std::uint32_t, unsigned> wait_for_word{"cuStreamWaitValue32_v2"};
  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*> destroy_event{"cuEventDestroy_v2"};
  Function<void*, void*> record_context{"cuCtxRecordEvent"};
  Function<void*> query_event{"cuEventQuery"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
};

/// Only once the driver is loaded. The first call looks all of it up, which takes the loader's
/// lock: a thread that is paused later on may hold that.
const Driver& driver();

}  // namespace ckpt::tracker
