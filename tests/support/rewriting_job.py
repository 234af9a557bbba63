"""A job that rewrites its host memory at full speed, and can tell whether it is of one moment.

Every process prints "PID ready", and answers SIGUSR1 with "PID check passed" if its memory is
intact and it has seen no child but its workers. On SIGUSR2 it prints "PID changed", the longest
step since the last time less the usual one, and how many steps there were. On SIGHUP it grows.
"""

import argparse
import array
import collections
import ctypes
import errno
import importlib
import mmap
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

MIB = 1 << 20
WORDS_PER_PAGE = mmap.PAGESIZE // 8
PAGES = MIB // mmap.PAGESIZE
MADV_WIPEONFORK, MADV_GUARD_INSTALL = 18, 102
ADVICE = {
    "private": mmap.MADV_NOHUGEPAGE,
    "huge": mmap.MADV_HUGEPAGE,
    "shared": mmap.MADV_NORMAL,
    "dontfork": mmap.MADV_DONTFORK,
    "wipeonfork": MADV_WIPEONFORK,
    "guarded": mmap.MADV_NORMAL,
    "replaced": mmap.MADV_NOHUGEPAGE,
    "constant": mmap.MADV_NOHUGEPAGE,
}
NOISE = os.urandom(MIB)
# By name, so that mypy does not follow into a module without annotations.
jobs = importlib.import_module("jobs")
say: Callable[..., None] = jobs.say
use_gpu: Callable[[], Callable[[], bool]] = jobs.use_gpu


class Area:
    """Blocks of 1 MiB, no two alike. Step N writes N to each page of one block, in turn."""

    def __init__(self, kind: str, blocks: int) -> None:
        self.kind, self.blocks, self.steps = kind, blocks, blocks
        self.tag = int.from_bytes(os.urandom(4), "little") << 32
        flags = mmap.MAP_SHARED if kind == "shared" else mmap.MAP_PRIVATE
        # A gap in the middle has no pages.
        self.memory = mmap.mmap(-1, (blocks + 1) * MIB, flags=flags)
        self.memory.madvise(ADVICE[kind])
        self.has_guard = kind == "guarded" and self.advise(MADV_GUARD_INSTALL, blocks // 2 * MIB)
        for step in range(blocks):
            self.fill(self.block(step), step)

    def advise(self, advice: int, start: int) -> bool:
        try:
            self.memory.madvise(advice, start, MIB)
        except OSError:
            return False
        return True

    def start_of(self, step: int) -> int:
        number = step % self.blocks
        return (number + (number >= self.blocks // 2)) * MIB

    def block(self, step: int) -> memoryview:
        return memoryview(self.memory)[self.start_of(step) :][:MIB]

    def stamp(self, block: memoryview, step: int) -> None:
        block.cast("Q")[::WORDS_PER_PAGE] = array.array("Q", [self.tag + step]) * PAGES

    def fill(self, block: memoryview, step: int) -> None:
        block[:] = NOISE
        self.stamp(block, step)

    def step(self) -> None:
        if self.kind == "constant":
            return
        if self.kind == "replaced":
            self.advise(mmap.MADV_DONTNEED, self.start_of(self.steps))
            self.block(self.steps)[:] = NOISE
        self.stamp(self.block(self.steps), self.steps)
        self.steps += 1

    def is_intact(self) -> bool:
        expected = bytearray(MIB)
        for step in range(self.steps - self.blocks, self.steps):
            self.fill(memoryview(expected), step)
            if expected != self.block(step):
                return False
        gap = ctypes.c_char.from_buffer(self.memory, self.blocks // 2 * MIB)
        return self.has_guard == is_bad(gap)


def is_bad(place: ctypes.c_char) -> bool:
    """Whether the kernel cannot read there."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.access(ctypes.byref(place), os.F_OK)
    return ctypes.get_errno() == errno.EFAULT


def has_seen_no_stranger(workers: int) -> bool:
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return len(children) == workers and (workers > 0 or signal.SIGCHLD not in signal.sigpending())


def work(areas: list[Area], workers: int, options: argparse.Namespace) -> None:
    on_gpu = use_gpu() if options.gpu else lambda: True
    signals = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP]
    grown = []
    # Counted by the millisecond, so that they take no memory to speak of.
    steps: collections.Counter[int] = collections.Counter()
    say("ready")
    while True:
        start = time.monotonic()
        for area in areas:
            area.step()
        on_gpu()
        got = signal.sigtimedwait(signals, options.rest)
        steps[round(1000 * (time.monotonic() - start))] += 1
        if got is None:
            continue
        if got.si_signo == signal.SIGUSR1:
            is_intact = all(area.is_intact() for area in areas) and on_gpu()
            say("check", "passed" if is_intact and has_seen_no_stranger(workers) else "FAILED")
        elif got.si_signo == signal.SIGUSR2:
            say("changed", (max(steps) - steps.most_common(1)[0][0]) / 1000, steps.total())
            steps.clear()
        elif got.si_signo == signal.SIGHUP:
            grown.append(Area("constant", options.growth))
            say("grown")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="+", metavar="KIND:MIB", help=", ".join(ADVICE))
    parser.add_argument("--workers", type=int, default=0, help="forked once the areas are full")
    parser.add_argument("--rest", type=float, default=0, help="seconds, after each step")
    parser.add_argument("--growth", type=int, default=2, metavar="MIB")
    parser.add_argument("--gpu", action="store_true", help="each step also calls CUDA")
    options = parser.parse_args()
    blocked = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGCHLD]
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    areas = [Area(kind, int(size)) for kind, size in (one.split(":") for one in options.areas)]
    for _ in range(options.workers):
        if os.fork() == 0:
            kept = [one for one in areas if one.kind not in ("shared", "dontfork", "wipeonfork")]
            work(kept, 0, options)
    work(areas, options.workers, options)


if __name__ == "__main__":
    main()
