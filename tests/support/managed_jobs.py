"""Jobs with managed memory, on the driver's API alone: `managed_jobs.py KIND [ARGUMENT...]`.

They answer as those of jobs.py do, but for the last two, which print JSON and end.
"""

import ctypes
import itertools
import json
import os
import signal
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

from driver_answers import MIB, attribute, cuda, free, use
from jobs import answer, say, use_gpu

PAGE = 4096
GLOBAL, HOST = 1, 2
CPU = -1
READ_MOSTLY, PREFERRED, ACCESSED_BY = 1, 3, 5
HEAD = b".version 6.0\n.target sm_50\n.address_size 64\n"
ADD_ONE = b""".visible .entry add_one(.param .u64 words, .param .u32 count) {
  .reg .u32 i;
  .reg .u64 at;
  mov.u32 i, %ctaid.x;
  ld.param.u64 at, [words];
  mad.wide.u32 at, i, 4, at;
  red.global.add.u32 [at], 1;
}"""


def allocate(size, flags=HOST):
    pointer = c_uint64()
    return cuda.cuMemAllocManaged(byref(pointer), c_size_t(size), flags), pointer.value


def managed(size, flags=HOST):
    code, address = allocate(size, flags)
    assert code == 0, code
    return address


def call(name, version, address, size, *rest):
    """Finds the function as the CUDA runtime of that version does."""
    found = c_void_p()
    assert cuda.cuGetProcAddress_v2(name.encode(), byref(found), version, c_uint64(0), None) == 0
    return ctypes.CFUNCTYPE(c_int)(found.value)(c_uint64(address), c_size_t(size), *rest)


def advise(address, size, advice, gpu=0):
    return call("cuMemAdvise", 8000, address, size, advice, gpu)


def prefetch(address, size, gpu=0):
    return call("cuMemPrefetchAsync", 8000, address, size, gpu, None)


def advice_for(address, size):
    """Whether it is read mostly, its preferred place, who accesses it, and its last prefetch."""
    values = [(c_int * count)() for count in (1, 1, 2, 1)]
    places = (c_void_p * 4)(*map(ctypes.addressof, values))
    sizes = (c_size_t * 4)(*map(ctypes.sizeof, values))
    arguments = (c_int * 4)(1, 2, 3, 4), c_size_t(4), c_uint64(address), c_size_t(size)
    code = cuda.cuMemRangeGetAttributes(places, sizes, *arguments)
    return code or [number for value in values for number in value]


def load(text):
    module = c_void_p()
    assert cuda.cuModuleLoadData(byref(module), HEAD + text) == 0
    return module


def counter(address, count):
    """Returns what has the GPU add 1 to that many words, without waiting for it."""
    kernel, words = c_void_p(), (c_uint64(address), c_uint32(count))
    assert cuda.cuModuleGetFunction(byref(kernel), load(ADD_ONE), b"add_one") == 0

    def launch():
        arguments = (c_void_p * 2)(*map(ctypes.addressof, words))
        assert cuda.cuLaunchKernel(kernel, count, 1, 1, 1, 1, 1, 0, None, arguments, None) == 0

    return launch


def is_mapped(address):
    lines = Path("/proc/self/maps").read_text().splitlines()
    bounds = ([int(bound, 16) for bound in line.split()[0].split("-")] for line in lines)
    return any(begin <= address < end for begin, end in bounds)


def keep_on(name, step):
    """Has a thread run `step` for ever. The check that it returns waits for two more."""
    done = [0]

    def work():
        for number in itertools.count():
            step(number)
            done[0] += 1
            if number % 10 == 0:
                say(name)
            time.sleep(0.002)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()

    def goes_on():
        wanted = done[0] + 2
        while thread.is_alive() and done[0] < wanted:
            time.sleep(0.002)
        return thread.is_alive()

    return goes_on


def busy(flags=HOST):
    """The GPU counts in the first page of some memory, and a thread without CUDA in the others."""
    tracked = use_gpu()
    context = use(0)
    contents = {}
    for size in (1, 3 * MIB + 5, 1000, 2 * MIB):
        assert free(managed(MIB, int(flags))) == 0
        address, data = managed(size, int(flags)), os.urandom(size)
        assert cuda.cuMemcpyHtoD_v2(c_uint64(address), data, c_size_t(size)) == 0
        contents[address] = data
    assert advise(address, MIB, READ_MOSTLY) == advise(address, MIB, PREFERRED, CPU) == 0
    assert advise(address, 2 * MIB, ACCESSED_BY) == prefetch(address + MIB, MIB) == 0
    stride = PAGE // 4
    shared = managed(MIB, int(flags))
    ctypes.memset(shared, 0, MIB)
    words = (c_uint32 * (MIB // 4)).from_address(shared)
    launch = counter(shared, stride)

    def count_on_the_gpu(number):
        assert cuda.cuCtxSetCurrent(context) == prefetch(shared, PAGE) == 0
        launch()
        assert cuda.cuCtxSynchronize() == 0
        assert set(words[:stride]) == {number + 1}

    def count_on_the_cpu(number):
        for at in range(stride, len(words), stride):
            assert words[at] == number
            words[at] += 1

    def is_as_it_was():
        advice = [advice_for(at, MIB) for at in (address, address + MIB)]
        return (
            all(ctypes.string_at(at, len(data)) == data for at, data in contents.items())
            and advice == [[1, CPU, 0, -2, -2], [0, -2, 0, -2, 0]]
            and free(managed(PAGE, int(flags))) == 0
        )

    checks = keep_on("gpu", count_on_the_gpu), keep_on("cpu", count_on_the_cpu)
    answer(tracked, is_as_it_was, *checks)


def forked():
    """As with a DataLoader, whose workers start after the optimiser has its state."""
    use(0)
    address = managed(4 * MIB)
    ctypes.memset(address, 7, 4 * MIB)
    if os.fork() == 0:
        answer(lambda: not is_mapped(address))

    def a_new_child_has_none():
        if (child := os.fork()) == 0:
            os._exit(is_mapped(address))
        return os.waitpid(child, 0)[1] == 0

    answer(lambda: ctypes.string_at(address, 4 * MIB) == b"\7" * 4 * MIB, a_new_child_has_none)


def until_asked(flags, mebibytes=1, count=1, ending="free"):
    """It has that memory until its first check."""
    use(0)
    size = max(int(mebibytes) * MIB, 1)
    addresses = []
    for _ in range(int(count)):
        addresses.append(managed(size, int(flags)))
        ctypes.memset(addresses[-1], 7, size)

    def give_up():
        if not addresses:
            return True
        is_intact = ctypes.string_at(addresses[-1], 1) == b"\7"
        if ending == "free":
            assert not any(map(free, addresses))
        else:
            assert cuda.cuDevicePrimaryCtxReset_v2(0) == 0
            use(0)
        addresses.clear()
        return is_intact

    answer(give_up)


def variable():
    """What __managed__ compiles to."""
    tracked = use_gpu()
    module, address = load(b".visible .global .attribute(.managed) .u32 shared;"), c_uint64()
    if hasattr(cuda, "cuModuleGetGlobal_v2"):
        assert cuda.cuModuleGetGlobal_v2(byref(address), None, module, b"shared") == 0
    answer(tracked)


def answers():
    """What a job can find out about such memory."""
    found = {"before a context": (cuda.cuInit(0), allocate(PAGE)[0])}
    context = use(0)
    size = 4 * MIB + 100
    start = managed(size)
    inner, base, length, kind = start + MIB, c_uint64(), c_size_t(), c_int()
    cuda.cuMemGetAddressRange_v2(byref(base), byref(length), c_uint64(inner))
    values = [c_uint64() for _ in range(2)]
    places = (c_void_p * 2)(*map(ctypes.addressof, values))
    cuda.cuPointerGetAttributes(2, (c_int * 2)(2, 8), places, c_uint64(inner))
    first_gpu, host = c_uint64(1), c_uint64(2)  # as CUmemLocation
    one, of_a_page, zero = c_size_t(1), (c_size_t * 1)(PAGE), c_uint64(0)
    stream = c_void_p()
    assert cuda.cuStreamCreate(byref(stream), 1) == 0

    def range_attribute(number, size=4):
        arguments = c_size_t(size), number, c_uint64(inner), c_size_t(PAGE)
        return cuda.cuMemRangeGetAttribute(byref(kind), *arguments) or kind.value

    def attach(address, size):
        return cuda.cuStreamAttachMemAsync(stream, c_uint64(address), c_size_t(size), 4)

    def batch(name, *more):
        at = byref(c_uint64(inner))
        return getattr(cuda, name)(at, of_a_page, one, *more, zero, stream)

    def copies():
        words, copy = c_uint64(inner), ctypes.create_string_buffer(8)
        codes = [
            cuda.cuMemsetD32Async(words, 0x61616161, one, stream),
            cuda.cuMemcpyDtoDAsync_v2(c_uint64(inner + 4), words, c_size_t(4), stream),
            cuda.cuStreamSynchronize(stream),
            cuda.cuMemcpyDtoH_v2(copy, words, c_size_t(8)),
        ]
        return codes, copy.raw.decode(), ctypes.string_at(inner, 8).decode()

    print(json.dumps(found | {
        "fill and copy": copies(),
        "range": (base.value == start, length.value == size),
        "start and size": (attribute(11, inner)[1] == start, attribute(12, inner)[1] == size),
        "context": attribute(1, inner) == (0, context.value),
        "type, and is managed": [attribute(2, inner)[1], attribute(8, inner)[1]],
        "both at once": [value.value for value in values],
        "no advice": advice_for(start, size),
        "advise two pages": [
            advise(inner + PAGE - 1, 2, advice) for advice in (READ_MOSTLY, PREFERRED, ACCESSED_BY)
        ],
        "prefetch them": prefetch(inner, 2 * PAGE, CPU),
        "their advice": advice_for(inner, 2 * PAGE),
        "with a neighbour": [advice_for(inner - 1, 2), advice_for(inner, 2 * PAGE + 1)],
        "unset": [advise(inner, 1, advice + 1) for advice in (READ_MOSTLY, PREFERRED, ACCESSED_BY)],
        "each page": [advice_for(at, PAGE) for at in (inner, inner + PAGE)],
        "by location": [
            call("cuMemAdvise", 12020, inner, PAGE, PREFERRED, host),
            call("cuMemPrefetchAsync", 12020, inner, PAGE, first_gpu, 0, None),
        ],
        "their types and a number": [range_attribute(number) for number in (5, 7, 8)],
        "a batch": (batch("cuMemPrefetchBatchAsync", byref(host), byref(zero), one),
                    range_attribute(4), batch("cuMemDiscardBatchAsync")),
        "wrong size": range_attribute(1, 8),
        "no such GPU": prefetch(inner, PAGE, 99),
        "no such advice": advise(inner, PAGE, 99),
        "beyond the end": prefetch(inner, 1 << 40),
        "attach": [attach(start, 0), attach(start, size), attach(start, PAGE)],
        "unpin it": cuda.cuMemHostUnregister(c_uint64(start)) != 0,
        "allocate nothing, or with other flags": [allocate(0)[0], allocate(PAGE, 3)[0]],
        "free the inside": free(inner),
        "free, twice": (free(start), free(start)),
    }))  # fmt: skip


def endings():
    """For each way in which the memory ends: the codes, and whether it is still mapped."""
    use(0)
    found = {}
    address = managed(64 * MIB)
    counter(address, 8)()
    found["with work queued"] = free(address), cuda.cuCtxSynchronize(), is_mapped(address)
    stream, graph = c_void_p(), c_void_p()
    assert cuda.cuStreamCreate(byref(stream), 1) == 0
    for name, mode in (("global", 0), ("relaxed", 2)):
        address = managed(64 * MIB)
        assert cuda.cuStreamBeginCapture_v2(stream, mode) == 0
        codes = allocate(PAGE)[0], free(address), cuda.cuStreamEndCapture(stream, byref(graph))
        found[f"in a {name} capture"] = *codes, is_mapped(address)
    address = managed(64 * MIB)
    found["with its context"] = cuda.cuDevicePrimaryCtxReset_v2(0), is_mapped(address)
    print(json.dumps(found))


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    globals()[sys.argv[1]](*sys.argv[2:])
