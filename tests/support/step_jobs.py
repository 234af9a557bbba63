"""Jobs that get ready for snapshots: `step_jobs.py KIND`. They obey files in their directory."""

import ctypes
import fcntl
import itertools
import os
import random
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import ckpt

from python_jobs import idle, say, wait_for

SIZE = 16 << 20


def take_steps(work, callback=lambda: None):
    """Logs "step N restored" if a restore came in the midst of the work."""
    step = 0
    ckpt.on_snapshot(lambda: (say("callback", step), callback()), at_step=True)
    for step in itertools.count(1):
        generation = ckpt.generation()
        work(step)
        say("step", step, "whole" if ckpt.generation() == generation else "restored")
        ckpt.end_of_step()
        if step == 1:
            say("ready")


def ranks():
    """Each step needs both ranks, and one ends it much later. It also has a worker."""
    ends = socket.socketpair()
    rank = int(os.fork() == 0)

    def work(step):
        ends[rank].send(b"x")
        ends[rank].recv(1)
        time.sleep(0.1 * rank)
        if step == 2 and rank == 1 and os.fork() == 0:
            idle()

    take_steps(work)


def evaluates():
    def work(step):
        if step == 2:
            wait_for("train")
        time.sleep(0.01)

    take_steps(work)


def slow_callback():
    take_steps(lambda _: time.sleep(0.01), lambda: wait_for("return"))


def confined():
    os.chroot(".")
    for step in itertools.count(1):
        ckpt.end_of_step()
        say("ready" if step == 1 else "step", step)
        time.sleep(0.01)


def alarmed():
    """Takes ckpt's lock itself, and says what ended its wait."""

    def on_alarm(*_):
        raise TimeoutError

    ckpt.end_of_step()
    (link,) = (fd for fd in Path("/proc/self/fd").iterdir() if "ckpt-ready" in str(fd.resolve()))
    signal.signal(signal.SIGALRM, on_alarm)
    ckpt.on_snapshot(lambda: signal.setitimer(signal.ITIMER_REAL, 0.1), at_step=True)
    lock = os.open(link, os.O_RDWR)
    whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    fcntl.fcntl(lock, fcntl.F_OFD_SETLK, whole_file)
    try:
        ckpt.end_of_step()
        say("ready", "nothing")
    except TimeoutError:
        say("ready", "alarm")
    idle()


def section():
    """Another thread holds snapshots off until the step after the one at which they are due."""
    due, passed = threading.Event(), threading.Event()

    def hold():
        with ckpt.no_snapshot():
            say("ready")
            passed.wait()

    threading.Thread(target=hold).start()
    take_steps(lambda _: passed.set() if due.is_set() else time.sleep(0.01), due.set)


def scratch():
    """Has buffers on the host and on the GPU, and discards most of each if "discard" exists."""
    from ranks import cuda, made_by

    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(made_by(cuda.cuDevicePrimaryCtxRetain, 0))
    size = ctypes.c_size_t(SIZE)
    address = made_by(cuda.cuMemAlloc_v2, size)
    host = bytearray(random.randbytes(SIZE))
    in_c = (ctypes.c_char * SIZE).from_buffer(host)
    cuda.cuMemcpyHtoD_v2(address, in_c, size)
    host.reverse()
    # The first and last bytes are not part of what is discarded.
    edges = (host[0], host[-1])

    class Array:
        def __init__(self):
            self.__cuda_array_interface__ = {
                "data": (address.value + 1, False),
                "shape": (2, SIZE // 2 - 1),
                "strides": (1, 2),
                "typestr": "|u1",
            }

    def byte_at(offset):
        byte = ctypes.c_ubyte()
        at = ctypes.c_uint64(address.value + offset)
        cuda.cuMemcpyDtoH_v2(ctypes.byref(byte), at, ctypes.c_size_t(1))
        return byte.value

    ckpt.on_snapshot(lambda: 1 / 0)

    @ckpt.on_snapshot
    def discard():
        if Path("discard").exists():
            time.sleep(0.2)
            ckpt.discard(memoryview(host)[1:-1])
            ckpt.discard(Array())
        say("callback", edges == (host[0], host[-1]) == (byte_at(SIZE - 1), byte_at(0)))

    idle()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
