"""Takes all the GPU's free memory except for so many bytes: `neighbour_job.py BYTES`."""

import ctypes
import os
import sys
import time

cuda = ctypes.CDLL("libcuda.so.1")
context, pointer, free, total = (ctypes.c_uint64() for _ in range(4))
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
if (size := free.value - int(sys.argv[1])) > 0:
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
print(os.getpid(), "ready", flush=True)
time.sleep(600)
