"""Migrations of the reference job over loopback, with TLS and the server's directory on disk.

It needs root and a real GPU. The baseline is a stock save and restore through that disk.
"""

import shutil

from benchmark import Benchmark, heading, make_parser, print_gpu, row
from harness import Job, torch_job

LAYERS = {"reference": 16, "large": 80}
# The job, and the options of `ckpt run` and of `ckpt migrate`.
WAYS = {
    "`migrate`": ("reference", [], []),
    "`migrate`, tracked": ("reference", ["--track"], []),
    "`migrate --precopy`, tracked": ("reference", ["--track"], ["--precopy"]),
    "`migrate --precopy` of the large job, tracked": ("large", ["--track"], ["--precopy"]),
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
    parser.add_argument("--jobs", nargs="+", choices=LAYERS, default=[*LAYERS])
    parser.set_defaults(runs=1)
    options = parser.parse_args()
    print_gpu()
    with Benchmark(options) as bench:
        key = bench.make_key()
        # Both copies are on one host for a moment, so the new one needs addresses of its own.
        server = bench.serve(key)
        target = ["--to", server.url(), "--key-file", key, "--clone"]
        ways = {name: way for name, way in WAYS.items() if way[0] in options.jobs}
        # A migration uses its job up, and they are slow to start. But a target fills the GPU early
        # only if that has room for the job a second time, so the large one has it to itself.
        for size in options.jobs * options.runs:
            command = torch_job("llama", LAYERS[size])
            jobs = {n: bench.start(command, way[1]) for n, way in ways.items() if way[0] == size}
            for job in jobs.values():
                job.wait_ready()
            for name, job in jobs.items():
                if not ways[name][1]:
                    time_stock(bench, job)
                # The self-test and the compiling of the kernels happen once on a host.
                bench.swap("warm-up", job)
                bench.migrate(name, job, *target, *ways[name][2])
        print(*(line for line in server.log.read_text().splitlines() if "early" in line), sep="\n")

    heading("", "Whole command", "All pauses together")
    if "stock" in bench.samples:
        row("Stock", bench.cell("stock"), bench.cell("stock"))
    for name in ways:
        row(name, bench.cell(name), bench.cell(f"{name} pause"))


if __name__ == "__main__":
    main()
