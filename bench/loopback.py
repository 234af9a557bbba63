"""Migrations of the reference job over loopback, with TLS and the server's directory on disk.

It needs root and a real GPU. The baseline is a stock save and restore through that disk.
"""

import shutil

from benchmark import Benchmark, heading, make_parser, print_gpu, row
from harness import Job, torch_job

# The model's layers, and the options of `ckpt run` and of `ckpt migrate`.
WAYS = {
    "`migrate`": (16, [], []),
    "`migrate`, tracked": (16, ["--track"], []),
    "`migrate --precopy`, tracked": (16, ["--track"], ["--precopy"]),
    "The same, for the large job": (80, ["--track"], ["--precopy"]),
}


def time_stock(bench: Benchmark, job: Job) -> None:
    stock, snapshot = bench.stock(), bench.disk / "stock"
    with bench.timed("stock"):
        stock.save(job.pid, snapshot)
        job.reap()
        stock.restore(job.pid, snapshot)
    shutil.rmtree(snapshot)


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(runs=1)
    options = parser.parse_args()
    print_gpu()
    with Benchmark(options) as bench:
        # A migration uses its job up, and they are slow to start.
        names = [*WAYS] * options.runs
        jobs = [bench.start(torch_job("llama", WAYS[name][0]), WAYS[name][1]) for name in names]
        key = bench.make_key()
        # Both copies are on one host for a moment, so the new one needs addresses of its own.
        target = ["--to", bench.serve(key).url(), "--key-file", key, "--clone"]
        for job in jobs:
            job.wait_ready()
        time_stock(bench, jobs[0])
        # The self-test and the compiling of the kernels happen once on a host.
        bench.swap("warm-up", jobs[1])
        for name, job in zip(names, jobs, strict=True):
            bench.migrate(name, job, *target, *WAYS[name][2])

    heading("", "Whole command", "All pauses together")
    row("Stock", bench.cell("stock"), bench.cell("stock"))
    for name in WAYS:
        row(name, bench.cell(name), bench.cell(f"{name} pause"))


if __name__ == "__main__":
    main()
