"""A job without CUDA that holds N MiB of Gaussian bf16 numbers: `memory_job.py N`.

It answers SIGUSR1 with "PID check passed" if they are intact. On SIGUSR2 it rewrites 5% of them, in
runs of 4 MiB at random places, touches a page below them all, and prints "PID changed".
"""

import mmap
import os
import random
import signal
import struct
import sys
import zlib

MIB = 1 << 20
RUN = 4 * MIB


def weights(size: int) -> bytes:
    """Sign and exponent follow 256 samples of a Gaussian; the mantissa is noise."""
    gauss = random.Random(0).gauss
    samples = [struct.pack("<f", gauss(0, 0.02))[2:] for _ in range(256)]
    draws = os.urandom(size // 2)
    exponent_bits = draws.translate(bytes(sample[0] & 0x80 for sample in samples))
    mantissas = os.urandom(size // 2).translate(bytes(byte & 0x7F for byte in range(256)))
    low = int.from_bytes(exponent_bits, "little") | int.from_bytes(mantissas, "little")
    numbers = bytearray(size)
    numbers[0::2] = low.to_bytes(size // 2, "little")
    numbers[1::2] = draws.translate(bytes(sample[1] for sample in samples))
    return bytes(numbers)


def main() -> None:
    signals = [signal.SIGUSR1, signal.SIGUSR2]
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    # Each page touched here shifts all the numbers in CRIU's file.
    spare = 4 * MIB
    memory = mmap.mmap(-1, spare + int(sys.argv[1]) * MIB, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE, 0, spare)
    starts = range(spare, len(memory), RUN)
    for start in starts:
        memory[start : start + RUN] = weights(RUN)
    expected = zlib.crc32(memoryview(memory)[spare:])
    print(os.getpid(), "ready", flush=True)
    choose = random.Random(0)
    for changes in range(sys.maxsize):
        while signal.sigwait(signals) == signal.SIGUSR1:
            intact = zlib.crc32(memoryview(memory)[spare:]) == expected
            print(os.getpid(), "check", "passed" if intact else "FAILED", flush=True)
        for start in choose.sample(starts, round(len(starts) / 20)):
            memory[start : start + RUN] = weights(RUN)
        memory[changes * mmap.PAGESIZE % spare] = 1
        expected = zlib.crc32(memoryview(memory)[spare:])
        print(os.getpid(), "changed", flush=True)


if __name__ == "__main__":
    main()
