"""Time and host memory of `save --stop` and `restore`, for a job and one ten times its size."""

import shutil

from benchmark import Benchmark, heading, make_parser, row
from harness import memory_in_use, torch_job, watching_memory


def measure(bench: Benchmark, gibibytes: int) -> None:
    job, snapshot = (
        bench.start(torch_job("random", gibibytes)).wait_ready(),
        bench.disk / "snapshot",
    )
    with watching_memory() as saving:
        saved = bench.stop(f"{gibibytes} save", job, snapshot, "--engine", "stream")
    # The job's check takes memory of its own, and so stays outside.
    with watching_memory() as restoring:
        restored = bench.ckpt(f"{gibibytes} restore", "restore", "--from", snapshot)
    extra = max(saving) - saving[0], max(restoring) - memory_in_use()
    job.check()
    bench.end_jobs()
    shutil.rmtree(snapshot)
    seconds = [f"{result['seconds']:.1f} s" for result in (saved, restored)]
    row(f"{gibibytes} GiB", *seconds, *(f"{size >> 20} MiB" for size in extra))


def main() -> None:
    with Benchmark(make_parser(__doc__).parse_args()) as bench:
        heading("Random data", "Save", "Restore", "Extra memory to save", "To restore")
        for gibibytes in (4, 40):
            measure(bench, gibibytes)


if __name__ == "__main__":
    main()
