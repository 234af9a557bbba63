"""Compares two builds of ckpt on the reference job."""

import os
import shutil
import statistics
from pathlib import Path

from benchmark import REFERENCE, Benchmark, Result
from figures import markdown, spread
from harness import GIB, Job, wait_until
from plan import alone, pytorch

PLACES = ("disk", "tmpfs")
CYCLES = [f"{place}: {step}" for place in PLACES for step in ("save", "restore")]
COMPARED = [*CYCLES, "plain save pause", "in RAM, buffer kept"]


def evict(snapshot: Path) -> None:
    """Drops a durable snapshot from the page cache, and leaves the jobs' libraries there."""
    for path in snapshot.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stop_and_restore(bench: Benchmark, job: Job, place: str) -> None:
    snapshot = getattr(bench, place) / "snapshot"
    bench.stop(f"{place}: save", job, snapshot)
    if place == "disk":
        evict(snapshot)
    bench.restore(f"{place}: restore", job, snapshot)
    shutil.rmtree(snapshot)


def compare(this: Benchmark) -> None:
    other = Benchmark(this.options, this.scratch, this.options.against)
    # Each has its own job, so that it meets its own agent.
    pairs = [(bench, bench.start(this.llama(REFERENCE))) for bench in (other, this)]
    for _, job in pairs:
        job.wait_ready()
    # They take turns at each step, and turns at going first, so that drift hits both alike.
    orders = [pairs[::-1] if run % 2 else pairs for run in this.runs]

    # The first cycle pays for the self-test and the buffer, and the last frees the buffer.
    for bench, job in pairs:
        bench.swap("warm-up", job, "--keep-buffer")
    for order in orders:
        for bench, job in order:
            bench.swap("in RAM, buffer kept", job, "--keep-buffer")
    for bench, job in pairs:
        bench.swap("freeing", job)
    wait_until(lambda: all(job.anonymous_bytes() < 4 * GIB for _, job in pairs), "RAM to be freed")

    for order in orders:
        for place in PLACES:
            for bench, job in order:
                stop_and_restore(bench, job, place)
        for bench, job in order:
            bench.save("plain save", job, bench.disk / "snapshot")
            job.check()
            shutil.rmtree(bench.disk / "snapshot")
    this.samples |= {f"other {name}": other.samples[name] for name in COMPARED}


def table(results: Result) -> str:
    record = results["measurements"].get("against.builds", {})
    if record.get("state") != "measured":
        return ""
    rows = []
    for name in COMPARED:
        other, this = record["samples"][f"other {name}"], record["samples"][name]
        ratio = statistics.median(this) / statistics.median(other)
        rows.append([name, spread(other, "s"), spread(this, "s"), f"{ratio:.2f}"])
    return markdown(["", "The other build", "This build", "Ratio"], rows)


WORKLOADS = [alone("builds", compare, 180, pytorch(gpu=20, ram=32, disk=12))]
