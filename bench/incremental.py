"""What `save --parent` costs beside a full save, once and in a long series. Run it as root.

Every snapshot that counts is restored, from a cold page cache, and the job checked.
"""

import shutil
from pathlib import Path

from benchmark import Benchmark, drop_page_cache, heading, make_parser
from harness import GIB, Job, memory_job, torch_job


def cycle(bench: Benchmark, name: str, job: Job, snapshot: Path, parent: Path | None) -> None:
    saved = bench.stop(f"{name} save", job, snapshot, *(["--parent", parent] if parent else []))
    bench.samples[f"{name} size"].append(saved["stored_bytes"])
    bench.samples[f"{name} added"].append(saved["own_bytes"])
    if parent:
        shutil.rmtree(parent)
    drop_page_cache()
    bench.restore(f"{name} restore", job, snapshot)


def second(bench: Benchmark, job: Job, is_reference: bool) -> None:
    cycle(bench, "full", job, bench.disk / "first", None)
    if not is_reference:  # whose check is more inference
        job.change()
    cycle(bench, "second", job, bench.disk / "second", bench.disk / "first")
    shutil.rmtree(bench.disk / "second")


def series(bench: Benchmark, job: Job, length: int) -> None:
    for number in range(1, length + 1):
        job.change()
        parent = bench.disk / str(number - 1) if number > 1 else None
        cycle(bench, "series", job, bench.disk / str(number), parent)
    cycle(bench, "fresh", job, bench.disk / "fresh", None)
    bench.samples["last size"] = bench.samples["series size"][-1:]
    bench.samples["fresh restore"].clear()
    for _ in bench.runs:
        for name, snapshot in (("last", str(length)), ("fresh", "fresh")):
            job.end()
            drop_page_cache()
            bench.restore(f"{name} restore", job, bench.disk / snapshot)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--reference", action="store_true", help="the GPU job, and no series")
    parser.add_argument("--mebibytes", type=int, default=2000)
    parser.add_argument("--length", type=int, default=50)
    options = parser.parse_args()
    command = torch_job("llama") if options.reference else memory_job(options.mebibytes)
    with Benchmark(options) as bench:
        job = bench.start(command).wait_ready()
        for _ in bench.runs:
            second(bench, job, options.reference)
        if not options.reference:
            series(bench, job, options.length)

    heading("", "Full snapshot", "With `--parent`", "Ratio")
    bench.ratio_row("second snapshot: bytes added", "full size", "second added", "GiB", GIB)
    bench.ratio_row("second snapshot: `save --stop`", "full save", "second save")
    if not options.reference:
        bench.ratio_row(f"last of {options.length}: size", "fresh size", "last size", "GiB", GIB)
        bench.ratio_row(f"last of {options.length}: restore", "fresh restore", "last restore")
        print(f"\nThe biggest of the series: {max(bench.samples['series size']) / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
