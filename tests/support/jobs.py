"""Jobs with the habits of real ones, on the driver's API alone: `jobs.py KIND [ARGUMENT...]`.

Every process prints "PID ready", and answers SIGUSR1 with "PID check passed" if it is intact.
"""

import ctypes
import fcntl
import mmap
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path


def say(*words):
    os.write(1, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


def answer(*checks):
    say("ready")
    while signal.sigwait([signal.SIGUSR1]):
        say("check", "passed" if all(check() for check in checks) else "FAILED")


def fork(work):
    if os.fork() == 0:
        work()


def use_gpu(number=0, length=3 << 20):
    """Returns the check of some memory on it."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
    data = os.urandom(int(length))
    size = ctypes.c_size_t(len(data))
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(number)) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), size) == 0
    assert cuda.cuMemcpyHtoD_v2(pointer, data, size) == 0

    def is_intact():
        found = ctypes.create_string_buffer(len(data))
        return cuda.cuMemcpyDtoH_v2(found, pointer, size) == 0 and found.raw == data

    return is_intact


def on_gpus(*numbers):
    for number in numbers[1:]:
        fork(lambda: answer(use_gpu(number)))  # noqa: B023
    answer(use_gpu(numbers[0]))


def needier_on_each_gpu():
    fork(lambda: answer(use_gpu(1, 24 << 20)))
    answer(use_gpu(0))


def threaded(count):
    """Its threads wake now and then, so that one which has been derailed soon shows it."""

    def doze():
        while True:
            time.sleep(0.5)

    threading.stack_size(64 << 10)
    threads = [threading.Thread(target=doze) for _ in range(int(count))]
    for thread in threads:
        thread.start()
    answer(use_gpu(), lambda: all(thread.is_alive() for thread in threads))


def spinning(seconds):
    """Each check runs a kernel for about that long. It first sends the GPU more orders than the
    driver's buffer holds, as loading NCCL does, and allocates nothing big before that."""
    import torch

    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    size = ctypes.c_size_t(16 << 10)
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), size) == 0
    for _ in range(1000):
        assert cuda.cuMemcpyHtoDAsync_v2(pointer, bytes(size.value), size, None) == 0
    ones = torch.ones(1 << 20, device="cuda")

    def spin():
        torch.cuda._sleep(int(seconds) * 1_700_000_000)
        say("spinning")
        return ones.sum().item() == 1 << 20

    spin()
    answer(spin)


def stray_calls(library, way, binding):
    """Counts in a word on the GPU without a pause, by way of tests/jobs/stray_calls.cpp."""
    on_gpu = use_gpu()
    cuda, context, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    cuda.cuCtxGetCurrent(ctypes.byref(context))
    assert cuda.cuMemAlloc_v2(ctypes.byref(word), ctypes.c_size_t(2 << 20)) == 0
    write = getattr(ctypes.CDLL(library, getattr(os, binding)), way)

    def count():
        cuda.cuCtxSetCurrent(context)
        number = 0
        while write(word, number) == 0:
            number += 1

    counter = threading.Thread(target=count)
    counter.start()
    answer(on_gpu, counter.is_alive)


def holding_a_drivers_lock(trace, mebibytes):
    """Holds a lock that the driver's Restore needs, until it finds `trace` and writes to it."""
    on_gpu = use_gpu()
    cuda, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    for left in reversed(range(int(mebibytes))):
        data = os.urandom(1 << 20) if left else b"the last bytes on the GPU" * 1000
        assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(len(data))) == 0
        assert cuda.cuMemcpyHtoD_v2(pointer, data, ctypes.c_size_t(len(data))) == 0
    del data
    cuda.sim_hold_lock(1)
    say("ready")
    while not os.path.exists(trace):
        time.sleep(0.005)
    Path(trace).write_text("ran")
    cuda.sim_hold_lock(0)
    answer(on_gpu)


def on_two_gpus(length=3 << 20):
    """Each check reads its memory from the context that is then current, as a peer if need be."""
    cuda = ctypes.CDLL("libcuda.so.1")
    first = use_gpu(0, length)
    context = ctypes.c_void_p()
    cuda.cuCtxGetCurrent(ctypes.byref(context))
    second = use_gpu(1, length)
    assert cuda.cuCtxEnablePeerAccess(context, 0) == 0
    answer(first, second)


def changing(length, trigger):
    """Once the file `trigger` exists, moves the chunks of its GPU memory about, puts new bytes in
    three of them, and removes the file."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, pointer, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(int(length))
    data = [os.urandom(size.value)]
    use_gpu(0, 4096)
    cuda.cuCtxGetCurrent(ctypes.byref(context))
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), size) == 0
    assert cuda.cuMemcpyHtoD_v2(pointer, data[0], size) == 0

    def change():
        while not os.path.exists(trigger):
            time.sleep(0.02)
        data[0] = data[0][8 << 20 :] + os.urandom(6 << 20) + data[0][: 2 << 20]
        assert cuda.cuCtxSetCurrent(context) == 0
        assert cuda.cuMemcpyHtoD_v2(pointer, data[0], size) == 0
        os.unlink(trigger)

    def is_intact():
        found = ctypes.create_string_buffer(size.value)
        return cuda.cuMemcpyDtoH_v2(found, pointer, size) == 0 and found.raw == data[0]

    threading.Thread(target=change).start()
    answer(is_intact)


def partly_tracked():
    """A child that starts CUDA after fork, one that runs without the preload, and an idle one."""
    fork(lambda: answer(use_gpu()))
    subprocess.Popen(
        [sys.executable, __file__, "on_gpus", "0"], env=os.environ | {"LD_PRELOAD": ""}
    )
    on_gpu = use_gpu()
    fork(lambda: time.sleep(600))
    answer(on_gpu)


def mapped_memory():
    """Three allocations of the same bytes: one mapped twice, one whose handle is released, and one
    that only a check maps."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, start, zero = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint64()
    data = os.urandom(2 << 20)
    size = ctypes.c_size_t(len(data))
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    span = ctypes.c_size_t(4 * len(data))
    assert cuda.cuMemAddressReserve(ctypes.byref(start), span, zero, zero, zero) == 0
    places = [ctypes.c_uint64(start.value + i * len(data)) for i in range(4)]
    handles = [ctypes.c_uint64() for _ in range(3)]

    def put(handle, place):
        assert cuda.cuMemMap(place, size, zero, handle, zero) == 0
        assert (
            cuda.cuMemSetAccess(place, size, (ctypes.c_int * 3)(1, 0, 3), ctypes.c_size_t(1)) == 0
        )

    def holds(place, expected):
        found = ctypes.create_string_buffer(len(data))
        return cuda.cuMemcpyDtoH_v2(found, place, size) == 0 and found.raw == expected

    for handle, place in zip(handles, places, strict=False):
        assert cuda.cuMemCreate(ctypes.byref(handle), size, (ctypes.c_int * 8)(1, 0, 1), zero) == 0
        put(handle, place)
        assert cuda.cuMemcpyHtoD_v2(place, data, size) == 0
    assert cuda.cuCtxSynchronize() == 0
    put(handles[0], places[3])
    assert cuda.cuMemRelease(handles[1]) == 0
    assert cuda.cuMemUnmap(places[2], size) == 0

    def is_intact():
        put(handles[2], places[2])
        assert cuda.cuMemUnmap(places[0], size) == 0
        put(handles[0], places[0])
        same = all(holds(place, data) for place in places)
        cuda.cuMemcpyHtoD_v2(places[0], data[::-1], size)
        shared = holds(places[3], data[::-1]) and holds(places[1], data)
        cuda.cuMemcpyHtoD_v2(places[0], data, size)
        return same and shared and cuda.cuMemUnmap(places[2], size) == 0

    answer(is_intact)


def parent_and_child():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    fork(lambda: answer(use_gpu()))
    answer(use_gpu())


def capturing():
    """Captures a graph until its first check."""
    on_gpu = use_gpu()
    cuda, stream, graph = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuStreamCreate(ctypes.byref(stream), 1) == 0
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
    answer(lambda: graph or cuda.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0, on_gpu)


def fill_the_gpu():
    on_gpu = use_gpu()
    cuda, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    for size in (1 << 30, 64 << 20, 2 << 20):
        while cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0:
            cuda.cuMemsetD32Async(pointer, 0x3F801234, ctypes.c_size_t(size // 4), None)
    answer(on_gpu)


def take_more(trigger, size):
    """Keeps 128 MiB, and takes `size` more once the file `trigger` exists. That must not fail."""
    on_gpu = use_gpu()
    cuda, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(128 << 20)) == 0
    say("ready")
    while not os.path.exists(trigger):
        time.sleep(0.005)
    code = cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(int(size)))
    answer(on_gpu, lambda: code == 0)


def forked_workers():
    """One child starts CUDA of its own. Two are forked after the parent's has started."""
    fork(lambda: answer(use_gpu()))
    on_gpu = use_gpu()
    # A worker opens and closes files until it has started.
    started, tell = os.pipe()
    pool = multiprocessing.get_context("fork").Pool(2, os.write, (tell, b"."))
    for _ in range(2):
        os.read(started, 1)
    answer(on_gpu, lambda: pool.map(abs, range(-50, 0)) == list(range(50, 0, -1)))


def late(trigger, how):
    """Forks a worker, or starts another CUDA program, once the file `trigger` exists."""

    def wait_and_start():
        while not os.path.exists(trigger):
            time.sleep(0.005)
        if how == "fork":
            fork(answer)
        else:
            subprocess.Popen([sys.executable, __file__, "on_gpus", "0"])
        time.sleep(600)

    on_gpu = use_gpu()
    threading.Thread(target=wait_and_start).start()
    answer(on_gpu)


def helper(library):
    """A child that only looks at the GPU."""

    def look():
        if library == "cuda":
            assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
            answer()
        nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        memory = (ctypes.c_uint64 * 5)(40 | 2 << 24)
        assert nvml.nvmlInit_v2() == 0
        assert nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0
        answer(lambda: nvml.nvmlDeviceGetMemoryInfo_v2(device, memory) == 0)

    fork(look)
    answer(use_gpu())


def nvml_then_fork():
    assert ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
    on_gpus(0, 0)


def worker_forked_with_nvml():
    """As in vLLM, the child starts NVML again and uses the GPU. The parent ends its own."""
    nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    memory = (ctypes.c_uint64 * 5)(40 | 2 << 24)

    def has_devices():
        return any("memfd" not in link and "/dev/nvidia" in link for link in open_files())

    def open_files():
        return [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]

    def work():
        assert nvml.nvmlInit_v2() == 0
        assert nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0
        answer(
            use_gpu(),
            lambda: nvml.nvmlDeviceGetMemoryInfo_v2(device, memory) == 0,
            lambda: has_devices() and not any("ckpt-device" in link for link in open_files()),
        )

    assert nvml.nvmlInit_v2() == 0
    fork(work)
    assert nvml.nvmlShutdown() == 0
    answer()


def ranks(path):
    """Two CUDA processes with the trace that NCCL leaves between ranks."""
    with open(path, "wb+") as file:
        file.truncate(4096)
        segment = mmap.mmap(file.fileno(), 0)
    os.unlink(path)
    fork(lambda: answer(use_gpu()))
    answer(use_gpu(), lambda: not segment.closed)


class IpcHandle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


def ipc(how, handle="", *prefix):
    """Exports GPU memory. A second process opens it, opens and closes it, or leaves it alone."""
    own_memory = use_gpu()
    cuda = ctypes.CDLL("libcuda.so.1")
    pointer = ctypes.c_uint64()
    if not handle:
        exported = IpcHandle()
        assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(4 << 20)) == 0
        assert cuda.cuIpcGetMemHandle(ctypes.byref(exported), pointer) == 0
        subprocess.Popen([*prefix, sys.executable, __file__, "ipc", how, bytes(exported).hex()])
    elif how != "unopened":
        imported = IpcHandle.from_buffer_copy(bytes.fromhex(handle))
        assert cuda.cuIpcOpenMemHandle_v2(ctypes.byref(pointer), imported, 1) == 0
        assert how == "open" or cuda.cuIpcCloseMemHandle(pointer) == 0
    answer(own_memory)


def io_uring():
    """Uses one if it can, as libuv does."""
    ctypes.CDLL(None).syscall(425, 4, ctypes.create_string_buffer(120))
    answer(use_gpu(), lambda: os.environ["UV_USE_IO_URING"] == "0")


def shared_memory(directory):
    """Each check changes the files, and expects to find what the one before it left."""
    libc = ctypes.CDLL(None)
    libc.sem_open.restype = ctypes.c_void_p
    name = f"/{Path(directory).name}".encode()
    named = ctypes.c_void_p(libc.sem_open(name, os.O_CREAT, 0o600, 0))
    unlinked = multiprocessing.get_context("fork").Semaphore(0)
    path = Path(directory, "deep/tensor")
    path.parent.mkdir(parents=True)
    content = os.urandom(1 << 20) + bytes(4 << 20) + os.urandom(1000)
    path.write_bytes(b"\0" + content)
    with path.open("rb+") as file:
        memory = mmap.mmap(file.fileno(), 0)
    count = 0

    def is_intact():
        nonlocal count
        count += 1
        memory[0] += 1
        unlinked.release()
        libc.sem_post(named)
        value = ctypes.c_int()
        libc.sem_getvalue(ctypes.c_void_p(libc.sem_open(name, 0)), ctypes.byref(value))
        counts = {count, value.value, unlinked.get_value()}
        return len(counts) == 1 and path.read_bytes() == bytes([count]) + content

    answer(is_intact)


def holding(*paths):
    files = [open(path, "rb") for path in paths]  # noqa: SIM115
    answer(lambda: all(file.read(1) for file in files))


def writing(path, lock):
    file = open(path, "rb+")  # noqa: SIM115
    if lock != "none":
        getattr(fcntl, lock)(file, fcntl.LOCK_EX)
    answer()


def plain_listener(address):
    """Like NCCL's: without SO_REUSEADDR, and with a connection closed and another open."""
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.bind((address, 0))
    listener.listen()
    clients = [socket.create_connection(listener.getsockname()[:2]) for _ in range(2)]
    listener.accept()[0].close()
    clients[0].close()
    kept = listener.accept()[0]
    answer(lambda: clients[1].send(b"x") and kept.recv(1) == b"x")


def passing_descriptors(*senders):
    """The parent, the child or both have sent the other a pipe, which a check then receives."""
    ends = dict(zip(("parent", "child"), socket.socketpair(), strict=True))
    me, other = ("parent", "child") if os.fork() else ("child", "parent")
    ends[other].close()
    if me in senders:
        out, into = os.pipe()
        os.write(into, me.encode())
        socket.send_fds(ends[me], [b"."], [out])
        os.close(out)

    def receive():
        return os.read(socket.recv_fds(ends[me], 1, 1)[1][0], 10) == other.encode()

    answer(lambda: other not in senders or receive())


def passing_what_the_parent_holds(what):
    """The child has sent a pipe's end, which a check then receives."""
    parents, childs = socket.socketpair()
    out, into = os.pipe()
    os.write(into, b"sent")

    def send():
        parents.close()
        os.close(into)
        socket.send_fds(childs, [b"."], [out])
        answer()

    fork(send)
    childs.close()
    os.close(into if what == "same-end" else out)
    answer(lambda: os.read(socket.recv_fds(parents, 1, 1)[1][0], 10) == b"sent")


def holding_batches():
    """As PyTorch, it knows each by its inode number, which no other file may then get."""

    def new_batch(size):
        path = Path(f"/dev/shm/torch_{os.urandom(8).hex()}")
        path.write_bytes(os.urandom(size))
        fd = os.open(path, os.O_RDWR)
        path.unlink()
        return fd

    for _ in range(100):
        os.close(new_batch(1))
    # A restore reads small files and big ones in different ways.
    known = {os.fstat(fd).st_ino: fd for fd in map(new_batch, (1, 1, 5 << 20))}

    def is_told_apart(fd):
        return known.get(os.fstat(fd).st_ino, fd) == fd

    def gets_new_batches():
        later = [new_batch(1) for _ in range(200)]
        are_apart = all(map(is_told_apart, [*known.values(), *later]))
        known.update((os.fstat(fd).st_ino, fd) for fd in later[::20])
        return are_apart

    answer(gets_new_batches)


def server(socket_file, address="127.0.0.1"):
    """A front end that passes each line to an engine over TCP, with some bytes always unread."""
    listener = socket.create_server((address, 0))
    local = socket.create_server(socket_file, family=socket.AF_UNIX)
    to_engine = socket.create_connection(listener.getsockname())
    to_front = listener.accept()[0]
    to_front.sendall(b"unread\n")

    def engine():
        for line in to_front.makefile("rb"):
            to_front.sendall(line.upper())

    fork(lambda: (threading.Thread(target=engine).start(), answer(use_gpu())))
    answers = to_engine.makefile("rb", buffering=0)

    def converse(client):
        for line in client.makefile("rb"):
            to_engine.sendall(line)
            client.sendall(answers.readline())
        say("closed")

    def accept(source):
        while True:
            threading.Thread(target=converse, args=source.accept()[:1]).start()

    for source in (listener, local):
        threading.Thread(target=accept, args=[source]).start()
    say("port", listener.getsockname()[1])
    answer()


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    globals()[sys.argv[1]](*sys.argv[2:])
