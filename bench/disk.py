"""What a disk can do."""

import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = 2 << 20
DEPTH = 32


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
