"""Prints, as JSON, what a job can find out about its GPU memory: `driver_answers.py TOPIC`."""

import ctypes
import json
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

MIB = 1 << 20
cuda = ctypes.CDLL("libcuda.so.1")


def use(gpu):
    context = c_void_p()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(byref(context), gpu) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    return context


def allocate(size):
    pointer = c_uint64()
    return cuda.cuMemAlloc_v2(byref(pointer), c_size_t(size)), pointer.value


def free(pointer):
    return cuda.cuMemFree_v2(c_uint64(pointer))


def attribute(number, pointer):
    value = c_uint64()
    return cuda.cuPointerGetAttribute(byref(value), number, c_uint64(pointer)), value.value


def pointers():
    answers = {"before a context": (cuda.cuInit(0), allocate(4 * MIB)[0])}
    context = use(0)
    size = 300 * MIB + 100
    start, other = allocate(size)[1], allocate(4 * MIB)[1]
    inner = start + 290 * MIB
    base, length, handle, one = c_uint64(), c_size_t(), c_uint64(), c_int(1)
    cuda.cuMemGetAddressRange_v2(byref(base), byref(length), c_uint64(inner))
    values = [c_uint64() for _ in range(2)]
    places = (c_void_p * 2)(*map(ctypes.addressof, values))
    cuda.cuPointerGetAttributes(2, (c_int * 2)(1, 12), places, c_uint64(inner))
    return answers | {
        "range": (base.value == start, length.value == size),
        "context": attribute(1, inner) == (0, context.value),
        "memory type": attribute(2, inner),
        "start and size": (attribute(11, inner)[1] == start, attribute(12, inner)[1] == size),
        "several at once": [value.value for value in values] == [context.value, size],
        "handle types": attribute(14, inner),
        "buffer IDs": attribute(7, start) == attribute(7, inner) != attribute(7, other),
        "set sync_memops": cuda.cuPointerSetAttribute(byref(one), 6, c_uint64(start)),
        "sync_memops": attribute(6, start),
        "retain a handle": cuda.cuMemRetainAllocationHandle(byref(handle), c_void_p(start)),
        "allocate nothing": allocate(0)[0],
        "allocate too much": allocate(1 << 40)[0],
        "free the inside": free(inner),
        "free null": free(0),
        "free, twice": (free(start), free(start)),
        "after the free": attribute(2, start)[0],
    }


def captures():
    use(0)
    stream, graph = c_void_p(), c_void_p()
    assert cuda.cuStreamCreate(byref(stream), 1) == 0
    answers = {}
    for name, mode in (("global", 0), ("relaxed", 2)):
        for step in ("allocate", "free"):
            pointer = allocate(4 * MIB)[1]
            assert cuda.cuStreamBeginCapture_v2(stream, mode) == 0
            code = allocate(4 * MIB)[0] if step == "allocate" else free(pointer)
            answers[f"{step} in {name}"] = code, cuda.cuStreamEndCapture(stream, byref(graph))
    return answers


def handles():
    use(0)
    size = c_size_t(4 * MIB)
    asked, found = (c_int * 8)(1, 0, 1, 0), (c_int * 8)()
    handle, again, address, fd = c_uint64(), c_uint64(), c_uint64(), c_int()
    zero = c_uint64(0)
    return {
        "odd size": cuda.cuMemCreate(byref(handle), c_size_t(1000), asked, zero),
        "too much": cuda.cuMemCreate(byref(handle), c_size_t(1 << 40), asked, zero),
        "create": cuda.cuMemCreate(byref(handle), size, asked, zero),
        "properties": (cuda.cuMemGetAllocationPropertiesFromHandle(found, handle), found[:4]),
        "export unasked": cuda.cuMemExportToShareableHandle(byref(fd), handle, 1, zero),
        "reserve": cuda.cuMemAddressReserve(byref(address), size, zero, zero, zero),
        "map": cuda.cuMemMap(address, size, zero, handle, zero),
        "release": cuda.cuMemRelease(handle),
        "retain": cuda.cuMemRetainAllocationHandle(byref(again), address),
        "unmap": cuda.cuMemUnmap(address, size),
        "map again": cuda.cuMemMap(address, size, zero, again, zero),
    }


def reset():
    use(0)
    inner = allocate(256 * MIB)[1] + 200 * MIB
    code = cuda.cuDevicePrimaryCtxReset_v2(0)
    use(0)
    return {"reset": code, "freed": attribute(2, inner)[0] != 0, "on": allocate(4 * MIB)[0]}


def reset_in_capture():
    use(0)
    stream = c_void_p()
    cuda.cuStreamCreate(byref(stream), 1)
    cuda.cuStreamBeginCapture_v2(stream, 2)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    use(0)
    return [free(allocate(100 * MIB)[1]) for _ in range(8)], allocate(100 * MIB)[0]


def peers():
    first = use(0)
    early = allocate(4 * MIB)[1]
    use(1)
    answers = {"enable": cuda.cuCtxEnablePeerAccess(first, 0)}
    use(0)
    late = allocate(4 * MIB)[1]
    use(1)
    found = ctypes.create_string_buffer(16)
    return answers | {
        "read": [cuda.cuMemcpyDtoH_v2(found, c_uint64(at), c_size_t(16)) for at in (early, late)]
    }


def copies_between_gpus():
    """Without peer access, in each direction and shape. PyTorch makes the first kind."""
    size, data, found = c_size_t(64), bytes(range(64)), ctypes.create_string_buffer(64)
    use(0)
    first = c_uint64(allocate(4 * MIB)[1])
    cuda.cuMemcpyHtoD_v2(first, data, size)
    use(1)
    second = c_uint64(allocate(4 * MIB)[1])

    def side(address):
        return 0, 0, 0, 0, 2, 0, address, 0, 0, 16, 2

    box = (c_uint64 * 25)(*side(second.value + 64), *side(first.value + 64), 16, 2, 2)
    codes = [cuda.cuMemcpyDtoDAsync_v2(second, first, size, None)]
    codes.append(cuda.cuMemcpy(c_uint64(second.value + 64), second, size))
    codes.append(cuda.cuMemcpy3DAsync_v2(box, None))
    use(0)
    codes.append(cuda.cuMemcpyDtoH_v2(found, c_uint64(first.value + 64), size))
    return codes, found.raw == data


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
