"""Times `save --stop` and `restore` on disk beside the disk's own ceiling. Run it as root.

The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
Whole commands are timed, and a restore starts with a cold page cache.
"""

import shutil

import disk
from benchmark import STEPS, Benchmark, heading, make_parser, reference_job, row
from harness import GIB, Job

WAYS = ("auto", "always", "never")


def measure(bench: Benchmark, job: Job, ways: list[str]) -> None:
    ceilings = dict(zip(STEPS, disk.ceiling(bench.disk, 4 * GIB), strict=True))
    full, child = bench.disk / "full", bench.disk / "child"
    for way in ways:
        stored = bench.cold_cycle(way, job, full, "--compress", way)["stored_bytes"]
        if way == "auto":
            for step, ceiling in ceilings.items():
                bench.samples[f"ceiling {step}"].append(ceiling)
                share = stored / ceiling / bench.samples[f"auto {step}"][-1]
                bench.samples[f"share {step}"].append(share)
            bench.cold_cycle("incremental", job, child, "--parent", full)
            shutil.rmtree(child)
        shutil.rmtree(full)


def print_tables(bench: Benchmark, ways: list[str]) -> None:
    heading("", "The disk's ceiling", "Whole command", "Share of the ceiling")
    for step in STEPS:
        ceiling = bench.cell(f"ceiling {step}", "GB/s", 1e9)
        row(step, ceiling, bench.cell(f"auto {step}"), bench.cell(f"share {step}", ""))
    row("the host's first save", "", bench.cell("first save"), "")
    print()
    heading("", "Full", "With `--parent`", "Ratio")
    bench.ratio_row("pause of `save --stop`", "auto save pause", "incremental save pause")
    others = [way for way in ways if way != "auto"]
    if others:
        print()
        heading("`--compress`", *(f"`{way}`" for way in others), "`auto` against the better")
        for step in STEPS:
            excess = max(bench.ratio(f"auto {step}", f"{way} {step}") for way in others) - 1
            row(step, *(bench.cell(f"{way} {step}") for way in others), f"{excess:+.0%}")


def main() -> None:
    parser = make_parser(__doc__, host_only=True)
    parser.add_argument("--against", nargs="*", choices=WAYS[1:], default=WAYS[1:])
    options = parser.parse_args()
    ways = ["auto", *options.against]
    with Benchmark(options) as bench:
        try:
            job = bench.start(reference_job(options)).wait_ready()
            # Once on a host, ckpt tests the driver and reads the job's libraries.
            bench.cold_cycle("first", job, bench.disk / "first")
            shutil.rmtree(bench.disk / "first")
            for _ in bench.runs:
                measure(bench, job, ways)
        except KeyboardInterrupt:
            if f"{ways[-1]} restore" not in bench.samples:
                raise
            print("Interrupted; these are the runs so far.\n")
    print_tables(bench, ways)


if __name__ == "__main__":
    main()
