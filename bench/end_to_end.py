"""Times ckpt beside the stock way on a real GPU, and prints a table. Run it as root.

Whole commands are timed. A save ends when the data is durable and the job gone; a restore from
disk starts with a cold page cache. The job's output is checked after every cycle.

With --against, the baseline is another ckpt tree instead, and only the reference job is used.
"""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

from benchmark import (
    STEPS,
    Benchmark,
    absolute,
    drop_page_cache,
    heading,
    make_parser,
    print_gpu,
    row,
)
from harness import GIB, Job, torch_job, wait_until


def plain_save(bench: Benchmark, job: Job) -> None:
    snapshot = bench.disk / "snapshot"
    bench.save("plain save", job, snapshot)
    job.check()
    shutil.rmtree(snapshot)


def wait_until_freed(job: Job) -> None:
    wait_until(lambda: job.anonymous_bytes() < 4 * GIB, "RAM to be freed")


def cycle(bench: Benchmark, job: Job, place: str, way: str) -> None:
    """`way` is "stock" or "auto"."""
    snapshot, name, stock = bench.places[place] / "snapshot", f"{place} {way}", bench.stock()
    if way == "stock":
        with bench.timed(f"{name} save"):
            stock.save(job.pid, snapshot)
        job.reap()
    else:
        bench.stop(f"{name} save", job, snapshot)
    bench.samples[f"{name} size"].append(sum(file.stat().st_size for file in snapshot.iterdir()))
    if place == "disk":
        drop_page_cache()
    if way == "stock":
        with bench.timed(f"{name} restore"):
            stock.restore(job.pid, snapshot)
        job.check()
    else:
        bench.restore(f"{name} restore", job, snapshot)
    shutil.rmtree(snapshot)


def ram_round(bench: Benchmark, job: Job) -> None:
    bench.stock_swap("ram stock", job)
    # The second cycle uses the buffer that the first kept, and then frees it.
    bench.swap("ram first", job, "--keep-buffer")
    bench.swap("ram kept", job)
    wait_until_freed(job)

    alias = bench.tree / "libexec/ckpt/bin/cuda-checkpoint"
    with bench.timed("ram alias"):
        for _ in range(2):
            subprocess.run([alias, "--toggle", "--pid", str(job.pid)], check=True)
    job.check()
    wait_until_freed(job)


def print_table(bench: Benchmark) -> None:
    median = {name: bench.median(name) for name in bench.samples}
    cell, limits = bench.cell, bench.limits

    def speed(label: str, baseline: str, name: str) -> None:
        gain = median[baseline] / median[name]
        stage = limits.get(name) or limits.get(f"{name} suspend", "")
        row(label, cell(baseline), cell(name), f"{gain:.1f}x", stage)

    heading("", "Baseline", "ckpt", "Result", "Limited by")
    for place in ("disk", "tmpfs"):
        for step in ("save", "restore"):
            speed(f"{place}: {step}", f"{place} stock {step}", f"{place} auto {step}")
    sizes = "disk stock size", "disk auto size"
    share = f"{median[sizes[1]] / median[sizes[0]]:.2f}"
    row("disk: snapshot size", *(cell(n, "GiB", GIB) for n in sizes), share, "")
    row("pause of a plain save", "", cell("plain save pause"), "", "")
    speed("32 GiB in RAM, first use", "ram stock", "ram first")
    speed("32 GiB in RAM, buffer kept", "ram stock", "ram kept")
    speed("32 GiB in RAM, through `cuda-checkpoint`", "ram stock", "ram alias")


def against_stock(options: argparse.Namespace) -> None:
    with Benchmark(options) as bench:
        reference, big = bench.start(torch_job("llama")), bench.start(torch_job("random", 32))
        reference.wait_ready()
        big.wait_ready()
        # The driver's self-test runs once per host, and is no part of a save.
        bench.swap("warm-up", reference)
        for _ in bench.runs:
            for place in bench.places:
                for way in ("stock", "auto"):
                    cycle(bench, reference, place, way)
            plain_save(bench, reference)
            ram_round(bench, big)
            bench.write_json()
    print_table(bench)


def evict(snapshot: Path) -> None:
    """Drops a durable snapshot from the page cache, and leaves the jobs' libraries there."""
    for path in snapshot.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stop_and_restore(bench: Benchmark, job: Job, place: str) -> None:
    snapshot = bench.places[place] / "snapshot"
    bench.stop(f"{place}: save", job, snapshot)
    if place == "disk":
        evict(snapshot)
    bench.restore(f"{place}: restore", job, snapshot)
    shutil.rmtree(snapshot)


def against_tree(options: argparse.Namespace) -> None:
    with Benchmark(options, options.against) as other, Benchmark(options) as this:
        this.published = other.published = {"other": other.samples, "this": this.samples}
        # Each has its own job, so that it meets its own agent.
        pairs = [(bench, bench.start(torch_job("llama"))) for bench in (other, this)]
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
            wait_until_freed(job)

        for order in orders:
            for place in this.places:
                for bench, job in order:
                    stop_and_restore(bench, job, place)
            for bench, job in order:
                plain_save(bench, job)
            this.write_json()

    heading("", str(other.tree), str(this.tree), "Ratio")
    cycles = [f"{place}: {step}" for place in this.places for step in STEPS]
    for name in (*cycles, "plain save pause", "in RAM, buffer kept"):
        ratio = this.median(name) / other.median(name)
        row(name, other.cell(name), this.cell(name), f"{ratio:.2f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--against",
        type=absolute,
        metavar="TREE",
        help="compare with this build or install tree instead of with stock",
    )
    options = parser.parse_args()
    if options.against and not (options.against / "bin/ckpt").exists():
        parser.error(f"{options.against} has no bin/ckpt")
    print_gpu()
    (against_tree if options.against else against_stock)(options)


if __name__ == "__main__":
    main()
