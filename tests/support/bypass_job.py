"""The reference model in one tracked process, which takes turns with the tracker and without it.

Without it, calls go straight to the driver, and the weights and activations lie in memory that the
driver allocated. Two processes differ by more than the tracker costs, and these turns do not.
It prints the seconds per token of each pair of turns, as JSON.
"""

import ctypes
import json
import mmap
import re
import struct
import time
from pathlib import Path

import torch

from torch_job import reference_model

PAIRS = 120
TOKENS = 8
FUNCTIONS = Path(__file__).parents[2] / "core/tracker/hooks/driver_functions.inc"
# The CUDA runtime asks for each function as of one of these.
VERSIONS = (2000, 3020, 4000, 7000, 10000, 11000, 11030, 11070, 12000, 12030, 12080, 13000)
Address = ctypes.c_void_p
Lookup = ctypes.CFUNCTYPE(Address, Address, ctypes.c_char_p)
ProcAddress = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, Address, ctypes.c_int, ctypes.c_uint64, Address
)


class Bypass:
    """Overwrites the tracker's entry points with jumps to the driver's, and puts them back."""

    def __init__(self) -> None:
        libc, self._cuda = ctypes.CDLL("libc.so.6"), ctypes.CDLL("libcuda.so.1")
        libc.dlvsym.restype = Address
        self._real_lookup = Lookup(libc.dlvsym(Address(libc._handle), b"dlsym", b"GLIBC_2.34"))
        real = ProcAddress(self.real("cuGetProcAddress_v2"))
        tracked = ctypes.cast(self._cuda.cuGetProcAddress_v2, ProcAddress)
        self._code: dict[int, tuple[bytes, bytes]] = {}
        for name in set(re.findall(r"cu[A-Z][A-Za-z0-9]+", FUNCTIONS.read_text())):
            for version in VERSIONS:
                stub, function = Address(), Address()
                tracked(name.encode(), ctypes.byref(stub), version, 0, None)
                real(name.encode(), ctypes.byref(function), version, 0, None)
                if not stub.value or stub.value == function.value or "ProcAddress" in name:
                    continue
                jump = b"\x49\xbb" + struct.pack("<Q", function.value) + b"\x41\xff\xe3"  # by r11
                self._code[stub.value] = ctypes.string_at(stub, len(jump)), jump
                page = Address(stub.value & -mmap.PAGESIZE)
                libc.mprotect(page, 1, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        if not self._code:
            raise RuntimeError("start this with `ckpt run --track`")

    def real(self, name: str) -> int:
        return int(self._real_lookup(self._cuda._handle, name.encode()))

    def switch(self, is_on: bool) -> None:
        for stub, code in self._code.items():
            ctypes.memmove(stub, code[is_on], len(code[is_on]))

    def is_the_trackers(self, address: int) -> bool:
        """Only memory from cuMemCreate has a handle."""
        kind = ctypes.CFUNCTYPE(ctypes.c_int, Address, Address)
        retain = kind(self.real("cuMemRetainAllocationHandle"))
        return bool(retain(ctypes.byref(ctypes.c_uint64()), address) == 0)


def main() -> None:
    torch.set_grad_enabled(False)
    model, generate = reference_model()
    generate(TOKENS)
    bypass = Bypass()
    # PyTorch keeps each stream's memory apart.
    streams = {False: torch.cuda.Stream(), True: torch.cuda.Stream()}
    weights = {}
    for is_on, stream in streams.items():
        bypass.switch(is_on)
        with torch.cuda.stream(stream):
            weights[is_on] = [parameter.data.clone() for parameter in model.parameters()]
        if bypass.is_the_trackers(weights[is_on][0].data_ptr()) == is_on:
            raise RuntimeError("the weights lie in the wrong kind of memory")

    def turn(is_on: bool) -> float:
        bypass.switch(is_on)
        for parameter, data in zip(model.parameters(), weights[is_on], strict=True):
            parameter.data = data
        with torch.cuda.stream(streams[is_on]):
            start = time.monotonic()
            generate(TOKENS)
            return (time.monotonic() - start) / TOKENS

    orders = [(False, True), (True, False)] * (PAIRS // 2)
    pairs = [{is_on: turn(is_on) for is_on in order} for order in [*orders[:2], *orders]][2:]
    print(json.dumps([{"tracked": pair[False], "bypassed": pair[True]} for pair in pairs]))


if __name__ == "__main__":
    main()
