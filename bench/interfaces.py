"""A save that ends the job, and its restore, through the command, Python and a container engine.

The jobs are untracked, and the smallest and the biggest that there are, so that a cost of one
interface shows whether it is fixed or grows with the job.
"""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmark import HUGE, SMALL, Benchmark
from containers import RUNC, RuncContainer, make_bundle
from harness import Job, wait_until
from plan import Measurement, Needs, Workload, llama, pytorch


def cycle(
    bench: Benchmark,
    job: Job,
    layers: int,
    stop: Callable[[Path], object],
    restore: Callable[[Path], int],
) -> None:
    """`restore` returns the job's PID."""
    snapshot = bench.disk / "snapshot"
    # Once on a host, ckpt reads the job's libraries. The small job comes first, and has the same.
    prefixes = ["first ", *[""] * len(bench.runs)] if layers == SMALL else [""]
    for prefix in prefixes:
        with bench.timed(f"{prefix}save"):
            stop(snapshot)
        job.reap()
        bench.drop_page_cache()
        with bench.timed(f"{prefix}restore"):
            job.pid = restore(snapshot)
        job.pids = [job.pid]
        job.check()
        shutil.rmtree(snapshot)


def through_command(layers: int, bench: Benchmark, job: Job) -> None:
    cycle(
        bench,
        job,
        layers,
        lambda snapshot: bench.ask("save", "--pid", job.pid, "--to", snapshot, "--stop"),
        lambda snapshot: bench.ask("restore", "--from", snapshot)["pid"],
    )


def through_python(layers: int, bench: Benchmark, job: Job) -> None:
    # It is on the path only once the benchmark has started.
    import ckpt

    cycle(
        bench,
        job,
        layers,
        lambda snapshot: ckpt.save(job.pid, snapshot, stop=True, program=bench.program),
        lambda snapshot: ckpt.restore(snapshot, program=bench.program).pid,
    )


def through_runc(layers: int, bench: Benchmark, hosts_job: Job) -> None:
    """It ends the job on the host, since the GPU may have no room for both."""
    hosts_job.end()
    bundle, log = bench.disk / "bundle", bench.scratch / "container.log"
    simulation = [bench.tree, Path(os.environ["SIM_GPU_DIR"])] if bench.is_simulated else []
    make_bundle(bundle, bench.llama(layers), {str(path): path for path in simulation})
    runc = RuncContainer(bundle, bench.tree, log, os.environ)
    try:
        job = Job(runc.start("run"), log)
        # Job.wait_ready would take the PID that the job prints, which is of its own namespace.
        wait_until(lambda: job.lines("ready") or not job.alive(), "the container", 400)
        cycle(
            bench,
            job,
            layers,
            partial(runc, "checkpoint", "--image-path"),
            partial(runc.start, "restore", "--image-path"),
        )
    finally:
        runc.delete()


def workload(size: str, layers: int, needs: Needs, seconds: float) -> Workload:
    """`seconds` are those of all the cycles through one interface."""
    start_seconds = 18
    measurements = [
        Measurement(f"{size}-command", partial(through_command, layers), seconds),
        Measurement(f"{size}-python", partial(through_python, layers), seconds),
        Measurement(
            f"{size}-runc",
            partial(through_runc, layers),
            start_seconds + seconds,
            Needs(programs=[str(RUNC)]),
        ),
    ]
    return Workload(llama(layers), start_seconds, needs, measurements)


WORKLOADS = [
    workload("small", SMALL, pytorch(gpu=4, disk=4), 20),
    workload("huge", HUGE, pytorch(gpu=76, ram=8, disk=50), 65),
]
