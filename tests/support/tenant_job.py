"""A server or a trainer for shared GPUs: `tenant_job.py driver|torch|jax MEBIBYTES [STEPS]`.

It prints "PID port N", and there answers one line for each connection: see Tenant. Every answer
depends on all the earlier ones, by way of the GPU's memory. With STEPS it also works by itself,
and prints "PID trained DIGEST" after that many.
"""

import ctypes
import hashlib
import os
import random
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

MIB = 1 << 20
BLOCK = 8 * MIB
PAGE = 4096


def say(*words: object) -> None:
    os.write(1, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


class Driver:
    def __init__(self) -> None:
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.context, self.event = ctypes.c_void_p(), ctypes.c_void_p()
        assert self.cuda.cuInit(0) == 0
        assert self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), 0) == 0
        self.enter()
        assert self.cuda.cuEventCreate(ctypes.byref(self.event), 2) == 0

    def enter(self) -> None:
        assert self.cuda.cuCtxSetCurrent(self.context) == 0

    def free_and_total(self) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert self.cuda.cuEventQuery(self.event) == 0
        assert self.cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return free.value, total.value

    def allocate(self, size: int) -> Any:
        address = ctypes.c_uint64()
        code = self.cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
        if code != 0:
            raise MemoryError(code)
        assert self.cuda.cuMemsetD32Async(address, 0, ctypes.c_size_t(size // 4), None) == 0
        assert self.cuda.cuCtxSynchronize() == 0
        return address.value

    def free(self, block: Any) -> None:
        assert self.cuda.cuMemFree_v2(ctypes.c_uint64(block)) == 0

    def write(self, block: Any, offset: int, data: bytes) -> Any:
        place, size = ctypes.c_uint64(block + offset), ctypes.c_size_t(len(data))
        assert self.cuda.cuMemcpyHtoD_v2(place, data, size) == 0
        return block

    def read(self, block: Any, offset: int) -> bytes:
        found, place = ctypes.create_string_buffer(PAGE), ctypes.c_uint64(block + offset)
        assert self.cuda.cuMemcpyDtoH_v2(found, place, ctypes.c_size_t(PAGE)) == 0
        return found.raw


class Torch(Driver):
    def allocate(self, size: int) -> Any:
        import torch

        return torch.zeros(size, dtype=torch.uint8, device="cuda")

    def write(self, block: Any, offset: int, data: bytes) -> Any:
        import torch

        block[offset : offset + len(data)] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return block

    def read(self, block: Any, offset: int) -> bytes:
        return bytes(block[offset : offset + PAGE].tolist())


class Jax(Driver):
    def allocate(self, size: int) -> Any:
        import jax

        return jax.numpy.zeros(size, "uint8")

    def write(self, block: Any, offset: int, data: bytes) -> Any:
        import jax

        return jax.lax.dynamic_update_slice(block, jax.numpy.frombuffer(data, "uint8"), [offset])

    def read(self, block: Any, offset: int) -> bytes:
        import jax

        return bytes(jax.lax.dynamic_slice(block, [offset], [PAGE]).tobytes())


class Tenant:
    """Each public method is a request."""

    def __init__(self, gpu: Driver, size: int) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._size = max(BLOCK, size // 32 // BLOCK * BLOCK)
        self._blocks = [gpu.allocate(self._size) for _ in range(size // self._size)]
        self._spare: list[Any] = []
        self._steps = 0
        for number, block in enumerate(self._blocks):
            self._blocks[number] = gpu.write(block, 0, random.Random(number).randbytes(MIB))

    def _digest(self) -> bytes:
        offsets = (0, MIB - PAGE, self._size - PAGE)
        pages = (self._gpu.read(block, at) for block in self._blocks for at in offsets)
        return hashlib.sha256(b"".join(pages)).digest()

    def ask(self) -> str:
        with self._lock:
            digest = self._digest()
            number = digest[0] % len(self._blocks)
            page = digest * (PAGE // len(digest))
            self._blocks[number] = self._gpu.write(self._blocks[number], self._size - PAGE, page)
            self._steps += 1
        return digest.hex()

    def digest(self) -> str:
        with self._lock:
            return self._digest().hex()

    def free(self) -> int:
        return self._gpu.free_and_total()[0]

    def total(self) -> int:
        return self._gpu.free_and_total()[1]

    def steps(self) -> int:
        return self._steps

    def grow(self, mebibytes: str) -> str:
        try:
            self._spare.append(self._gpu.allocate(int(mebibytes) * MIB))
        except MemoryError as error:
            return f"error {error}"
        return "ok"

    def expand(self, mebibytes: str) -> str:
        """As PyTorch's expandable segments do: it makes all the pieces before it maps one."""
        cuda, size, zero = self._gpu.cuda, ctypes.c_size_t(BLOCK), ctypes.c_uint64()
        handles = [ctypes.c_uint64() for _ in range(int(mebibytes) * MIB // BLOCK)]
        on_device, readable = (ctypes.c_int * 8)(1, 0, 1), (ctypes.c_int * 3)(1, 0, 3)
        for handle in handles:
            assert cuda.cuMemCreate(ctypes.byref(handle), size, on_device, zero) == 0
        for handle in handles:
            place = ctypes.c_uint64()
            assert cuda.cuMemAddressReserve(ctypes.byref(place), size, zero, zero, zero) == 0
            assert cuda.cuMemMap(place, size, zero, handle, zero) == 0
            assert cuda.cuMemSetAccess(place, size, readable, ctypes.c_size_t(1)) == 0
        return "ok"

    def capture(self, mebibytes: str, trigger: str) -> str:
        """Grows within the capture of a graph, once the file `trigger` exists."""
        cuda, stream, graph = self._gpu.cuda, ctypes.c_void_p(), ctypes.c_void_p()
        assert cuda.cuStreamCreate(ctypes.byref(stream), 1) == 0
        assert cuda.cuStreamBeginCapture_v2(stream, 2) == 0
        say("capturing")
        while not os.path.exists(trigger):
            time.sleep(0.005)
        size = ctypes.c_size_t(int(mebibytes) * MIB)
        code = cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), size)
        assert cuda.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
        return f"error {code}" if code else "ok"

    def retitle(self) -> str:
        """Writes over its first environment, as setproctitle does."""
        with open("/proc/self/stat") as file:
            start, end = map(int, file.read().rpartition(")")[2].split()[47:49])
        for name, value in os.environ.items():
            os.putenv(name, value)
        ctypes.memset(start, 0, end - start)
        return "ok"

    def shrink(self) -> str:
        self._gpu.free(self._spare.pop())
        return "ok"


def main(kind: str, mebibytes: str, steps: str = "0") -> None:
    gpu = {"driver": Driver, "torch": Torch, "jax": Jax}[kind]()
    tenant = Tenant(gpu, int(mebibytes) * MIB)
    listener = socket.create_server(("127.0.0.1", 0))

    def in_thread(work: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            gpu.enter()
            work(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def converse(client: socket.socket) -> None:
        with client:
            name, *arguments = client.recv(256).decode().split()
            client.sendall(str(getattr(tenant, name)(*arguments)).encode())

    def accept() -> None:
        while True:
            in_thread(converse, listener.accept()[0])

    def train() -> None:
        for _ in range(int(steps)):
            tenant.ask()
            time.sleep(0.001)
        say("trained", tenant.digest())

    in_thread(accept)
    say("port", listener.getsockname()[1])
    if steps != "0":
        in_thread(train)
    say("ready")
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
