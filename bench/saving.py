"""Saves, restores, swaps and migrations of a Llama that has generated tokens, beside stock.

A save ends when the data is durable and the job gone, and a restore from disk starts with a cold
page cache. The job's output is checked after every cycle.
"""

import shutil
from collections.abc import Sequence
from functools import partial

import disk
from benchmark import HUGE, LARGE, REFERENCE, Benchmark
from harness import GIB, Job, wait_until
from minio import MINIO
from network import Server
from plan import Measurement, Needs, Workload, llama, pytorch

BUCKET = "s3://bench/snapshot"


def cold_cycle(bench: Benchmark, job: Job, prefix: str = "") -> int:
    """Returns the bytes that were stored."""
    snapshot = bench.disk / "snapshot"
    stored: int = bench.stop(f"{prefix}save", job, snapshot)["stored_bytes"]
    bench.drop_page_cache()
    bench.restore(f"{prefix}restore", job, snapshot)
    shutil.rmtree(snapshot)
    return stored


def beside_the_ceiling(bench: Benchmark, job: Job) -> None:
    # Once on a host, ckpt reads the job's libraries.
    cold_cycle(bench, job, "first ")
    for _ in bench.runs:
        ceilings = disk.ceiling(bench.disk, GIB // 16 if bench.is_simulated else 4 * GIB)
        stored = cold_cycle(bench, job)
        bench.samples["size"].append(stored / GIB)
        for step, ceiling in zip(("save", "restore"), ceilings, strict=True):
            bench.samples[f"{step} ceiling"].append(ceiling)
            bench.samples[f"{step} share"].append(stored / ceiling / bench.samples[step][-1])


def stock_save(bench: Benchmark, job: Job) -> None:
    stock, snapshot = bench.stock(), bench.disk / "stock"
    with bench.timed("save"):
        stock.save(job.pid, snapshot)
    job.reap()
    bench.samples["size"].append(sum(file.stat().st_size for file in snapshot.iterdir()) / GIB)


def stock_cycle(bench: Benchmark, job: Job) -> None:
    stock, snapshot = bench.stock(), bench.disk / "stock"
    for _ in bench.long_runs:
        stock_save(bench, job)
        bench.drop_page_cache()
        with bench.timed("restore"):
            stock.restore(job.pid, snapshot)
        job.check()
        shutil.rmtree(snapshot)
        bench.samples["both"].append(bench.samples["save"][-1] + bench.samples["restore"][-1])


def from_the_cache(bench: Benchmark, job: Job) -> None:
    """Both copies are on disk, as for the second pod on a node."""
    bench.serve_bucket("bench")
    local, cache = bench.disk / "snapshot", bench.disk / "cache"
    bench.save("save", job, local)
    bench.ckpt("upload", "copy", local, BUCKET)
    # By default it would keep off a disk that is four fifths full.
    cached = [BUCKET, "--cache", cache, "--cache-size", "8G"]
    ways: dict[str, Sequence[object]] = {"directory": [local], "cache": cached}
    # The first round fills the cache. After that, each way is first in turn.
    order = list(ways)
    for prefix in ["first ", *[""] * len(bench.runs)]:
        for name in order:
            job.end()
            bench.restore(prefix + name, job, *ways[name])
        order.reverse()
    if not any(cache.glob("*/*.pack")):
        raise RuntimeError("the restores did without the cache")


def migration(bench: Benchmark, job: Job, flags: tuple[str, ...] = ()) -> None:
    """Over loopback, with TLS and the server's directory on disk. It uses the job up."""
    key = ["--key-file", bench.make_key()]
    command = [bench.program, "serve", "--allow-restore", *key, *bench.trace_flags("target")]
    server = Server(command, bench.disk / "store", bench.scratch / "server.log")
    bench.callback(server.stop)
    bench.swap("warm-up", job)
    # Both copies are on one host for a moment, so the new one needs addresses of its own.
    target = ["--to", server.url(), *key, "--clone", *flags]
    moved = bench.ckpt("migrate", "migrate", "--pid", job.pid, *target)
    job.reap()
    Job(moved["pid"], job.log).check()


def plain_save_and_restore(bench: Benchmark, job: Job) -> None:
    snapshot = bench.disk / "snapshot"
    for _ in bench.long_runs:
        bench.save("save", job, snapshot)
        job.end()
        bench.drop_page_cache()
        bench.restore("restore", job, snapshot)
        shutil.rmtree(snapshot)


def swap_with_buffer(bench: Benchmark, job: Job) -> None:
    idle = job.anonymous_bytes()
    for name in ["first", *["kept"] * len(bench.runs)]:
        bench.swap(name, job, "--keep-buffer")
    bench.swap("freeing", job)
    wait_until(lambda: job.anonymous_bytes() < idle + GIB, "RAM to be freed")


def park(bench: Benchmark, job: Job) -> None:
    for name in ["first", *["kept"] * len(bench.runs)]:
        bench.swap(name, job, "--keep-context")


def stock_swap(bench: Benchmark, job: Job) -> None:
    stock = bench.stock()
    for _ in bench.long_runs:
        with bench.timed("swap"):
            stock.suspend(job.pid)
            stock.resume(job.pid)
        job.check()


WORKLOADS = [
    Workload(
        llama(REFERENCE),
        20,
        pytorch(gpu=20, ram=32, disk=12),
        [
            Measurement("disk", beside_the_ceiling, 52),
            Measurement("stock", stock_cycle, 28),
            Measurement("cache", from_the_cache, 40, Needs(disk=25, programs=[str(MINIO), "curl"])),
            Measurement("migrate", migration, 12),
        ],
    ),
    Workload(
        llama(HUGE, "--track"),
        18,
        pytorch(gpu=76, ram=64, disk=50),
        [Measurement("huge", plain_save_and_restore, 80)],
    ),
]
# Stock does not compress, so few hosts have the disk for this.
ROOMY_WORKLOADS = [
    Workload(
        llama(HUGE), 18, pytorch(gpu=76, ram=80, disk=74), [Measurement("stock", stock_cycle, 180)]
    ),
]
LARGE_WORKLOADS = [
    Workload(
        llama(LARGE, "--track"),
        15,
        pytorch(gpu=36, ram=48),
        [Measurement("swap", swap_with_buffer, 16), Measurement("park", park, 14)],
    ),
    Workload(llama(LARGE), 15, pytorch(gpu=36, ram=40), [Measurement("stock", stock_swap, 25)]),
    # A target fills the GPU early only if that has room for the job a second time.
    Workload(
        llama(LARGE, "--track"),
        15,
        pytorch(gpu=76, ram=64, disk=25),
        [Measurement("precopy", partial(migration, flags=("--precopy",)), 18)],
    ),
]
