"""Saves of a job with a CUDA context and 16 GiB of host memory that never changes."""

import json
import shutil
import signal
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmark import Benchmark
from harness import Job, script
from plan import Measurement, Needs, Workload
from saving import stock_save


def start(bench: Benchmark, run: Sequence[str] | None) -> Job:
    size = f"constant:{64 if bench.is_simulated else 16384}"
    return bench.start(script("rewriting_job", size, "--gpu", "--rest", 0.001), run).wait_ready()


def save(bench: Benchmark, name: str, job: Job, to: Path, *flags: object) -> None:
    job.change()
    bench.save(name, job, to, *flags)
    job.change()
    bench.samples[f"{name} stall"].append(float(job.lines("changed")[-1][2]))


def first_and_next(bench: Benchmark, job: Job) -> None:
    first, second = bench.disk / "first", bench.disk / "second"
    for _ in bench.long_runs:
        save(bench, "first", job, first)
        save(bench, "next", job, second, "--parent", first)
        for snapshot in (first, second):
            shutil.rmtree(snapshot)
    job.check()


def series(bench: Benchmark, job: Job) -> None:
    """The interval leaves time for the check of the parent, as a user's would."""
    flags = ["--to", bench.disk / "series", "--every", "1s" if bench.is_simulated else "12s"]
    command = bench.command("save", "--pid", job.pid, *flags, *bench.trace_flags("round"))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as saves:
        assert saves.stdout
        try:
            for name in ["first"] + ["later"] * len(bench.long_runs):
                result = json.loads(saves.stdout.readline())
                if not result["ok"]:
                    raise RuntimeError(f"a round failed: {result['error']}")
                bench.samples[name].append(result["seconds"])
                bench.samples[f"{name} pause"].append(result["paused_seconds"])
        finally:
            saves.send_signal(signal.SIGINT)
    bench.ask("verify", result["location"])
    job.check()


NEEDS = Needs(gpu=2, ram=48, disk=20)
WORKLOADS = [
    Workload(
        partial(start, run=["--track"]),
        10,
        NEEDS,
        [Measurement("saves", first_and_next, 28), Measurement("series", series, 38)],
    ),
    Workload(partial(start, run=None), 10, NEEDS, [Measurement("stock", stock_save, 20)]),
]
