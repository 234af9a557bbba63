"""One node of a small job on several: `mesh_job.py RANK [OPTION...]`.

It connects to the next three of the addresses in $MESH, and logs "PID step N ADDRESS TIME". Each
connection carries a known stream both ways, faster than it is read, so that its queues are never
empty. A wrong byte or a closed connection ends the job with 1. Once the file "rest" exists it
stops, and exits with the number in "exit-RANK" when that does. SIGUSR1 makes new connections.

With --gpu the nodes also run collectives, whose kernels wait for the next node's as NCCL's do. A
node does not start to use its GPU while the file "late-RANK" exists, and none connects till then.
"""

import argparse
import contextlib
import ctypes
import importlib
import itertools
import mmap
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path

PORT = 7000
PERIOD = 100_003
BLOCK = 32 << 10
STREAM = random.Random(0).randbytes(PERIOD) * 2


def say(*words: object) -> None:
    os.write(1, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


class Stream:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.sent = self.received = 0

    def fill(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(4):
                start = self.sent % PERIOD
                self.sent += self.connection.send(
                    STREAM[start : start + BLOCK], socket.MSG_DONTWAIT
                )

    def read_some(self) -> None:
        data = self.connection.recv(BLOCK)
        start = self.received % PERIOD
        if not data or data != STREAM[start : start + len(data)]:
            say("corrupt" if data else "closed", self.received)
            os._exit(1)
        self.received += len(data)


def connect(address: str, port: int) -> socket.socket:
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((address, port))
        time.sleep(0.05)


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


def meet_again(rank: int, addresses: list[str], listener: socket.socket) -> None:
    """As NCCL does for a new communicator, with the addresses that it had at its start."""
    with listen(addresses[rank], 0) as fresh:
        place = " ".join(map(str, (rank, *fresh.getsockname()[:2])))
        with socket.create_connection((addresses[rank - 1], PORT), 30) as call:
            call.send(place.encode())
        with listener.accept()[0] as call:
            caller, address, port = call.recv(100).decode().split()
        socket.create_connection((address, int(port)), 30).close()
        fresh.accept()[0].close()
    say("met", caller)


def wait_while_there(*files: Path) -> None:
    while any(map(Path.exists, files)):
        time.sleep(0.02)


def run_collectives(rank: int, addresses: list[str]) -> threading.Event:
    """The event is set after each few."""
    late = [Path(f"late-{one}") for one in range(len(addresses))]
    wait_while_there(late[rank])
    # It loads the driver.
    ranks = importlib.import_module("ranks")
    cuda, made_by = ranks.cuda, ranks.made_by
    cuda.cuInit(0)
    context = made_by(cuda.cuDevicePrimaryCtxRetain, 0)
    cuda.cuCtxSetCurrent(context)
    words = (ctypes.c_uint32 * 2).from_buffer(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE))
    cuda.cuMemHostRegister_v2(words, ctypes.c_size_t(4096), 2)
    made_by(cuda.cuMemAlloc_v2, ctypes.c_size_t(4 << 20))
    places = [ctypes.c_uint64(ctypes.addressof(words) + offset) for offset in (0, 4)]
    stream = made_by(cuda.cuStreamCreate, 1)
    kernel = made_by(cuda.cuModuleGetFunction, made_by(cuda.cuModuleLoadData, ranks.MEET), b"meet")
    say("has", "a context")
    wait_while_there(*late)
    with listen(addresses[rank], PORT + 1) as listener:
        to_last = connect(addresses[rank - 1], PORT + 1)
        from_next = listener.accept()[0]
    to_last.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    progress = threading.Event()

    def tell() -> None:
        for count in itertools.count(1):
            while words[0] < count:
                time.sleep(0.001)
            to_last.send(b".")

    def hear() -> None:
        while from_next.recv(1):
            words[1] += 1

    def launch() -> None:
        cuda.cuCtxSetCurrent(context)
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, places))
        while True:
            # Node 0 is always ahead, and so its GPU is never idle by itself.
            for _ in range(6):
                time.sleep(0.01 * bool(rank))
                cuda.cuLaunchKernel(kernel, *[1] * 6, 0, stream, arguments, None)
            cuda.cuStreamSynchronize(stream)
            progress.set()

    for work in (tell, hear, launch):
        threading.Thread(target=work, daemon=True).start()
    return progress


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rank", type=int)
    parser.add_argument("--worker", action="store_true", help="has a child that only sleeps")
    parser.add_argument("--mem", type=int, default=0, metavar="MIB")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--rest", type=float, default=0.02)
    options = parser.parse_args()
    rank, addresses = options.rank, os.environ["MESH"].split()
    if options.worker and os.fork() == 0:
        signal.pause()
    signal.signal(signal.SIGUSR1, lambda *_: meet_again(rank, addresses, listener))
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    progress = run_collectives(rank, addresses) if options.gpu else None
    listener = listen(addresses[rank], PORT)
    streams = [Stream(connect(address, PORT)) for address in addresses[rank + 1 : rank + 4]]
    streams += [Stream(listener.accept()[0]) for _ in range(min(rank, 3))]
    ballast = [os.urandom(1 << 20) for _ in range(options.mem)]
    say("ready", len(ballast))
    for step in itertools.count(1):
        for stream in streams:
            stream.fill()
        for stream in streams:
            stream.read_some()
        if progress:
            progress.clear()
            progress.wait()
        say("step", step, listener.getsockname()[0], time.monotonic())
        time.sleep(options.rest)
        if Path("rest").exists():
            say("rests")
            while not (status := Path(f"exit-{rank}")).exists():
                time.sleep(0.02)
            say("exits")
            sys.exit(int(status.read_text()))


if __name__ == "__main__":
    main()
