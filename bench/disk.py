"""What a disk can do, and what it does while a command runs."""

import contextlib
import itertools
import mmap
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import sampling

BLOCK = 2 << 20
DEPTH = 32
SAMPLE_SECONDS = 0.1


def drop_page_cache() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def ceiling(directory: Path, size: int) -> tuple[float, float]:
    """Bytes per second, written and synced, then read: direct I/O with a deep queue."""
    path = directory / "ceiling"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_DIRECT, 0o600)
    buffers = [mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(DEPTH)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(BLOCK))

    def rate(transfer: Callable[[int, list[mmap.mmap], int], int]) -> float:
        def lane(number: int) -> int:
            offsets = range(number * BLOCK, size, DEPTH * BLOCK)
            return sum(transfer(fd, [buffers[number]], offset) for offset in offsets)

        start = time.monotonic()
        with ThreadPoolExecutor(DEPTH) as pool:
            moved = sum(pool.map(lane, range(DEPTH)))
        os.fsync(fd)
        return moved / (time.monotonic() - start)

    try:
        os.posix_fallocate(fd, 0, size)
        return rate(os.pwritev), rate(os.preadv)
    finally:
        os.close(fd)
        path.unlink()


@contextlib.contextmanager
def watching(directory: Path) -> Iterator[list[float]]:
    """Yields a list that ends up with the device's bytes per second, in tenths of a second."""
    device = directory.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")

    def reading() -> tuple[float, int]:
        fields = counters.read_text().split()
        return time.monotonic(), 512 * (int(fields[2]) + int(fields[6]))

    rates: list[float] = []
    with sampling(reading, SAMPLE_SECONDS) as readings:
        yield rates
    rates += [(now[1] - last[1]) / (now[0] - last[0]) for last, now in itertools.pairwise(readings)]


def rate_while_flowing(rates: list[float], limit: float) -> float:
    """The mean of the samples in which the disk was at work, at a quarter of `limit` or more."""
    flowing = [rate for rate in rates if rate >= limit / 4]
    return sum(flowing) / len(flowing) if flowing else 0
