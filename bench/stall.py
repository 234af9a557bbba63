"""For how long a save to disk stalls a tracked trainer, beside PyTorch's `async_save`.

A stall is what the job's own clock sees: its longest step, less its usual one. "Lost" adds up what
all its steps took beyond the usual, until the snapshot was written.
"""

import json
import os
import shutil
import signal
from dataclasses import dataclass, replace

from benchmark import Benchmark
from harness import GIB, Job, script, wait_until
from plan import Measurement, Needs, Workload

LEFT_FREE = 3 * GIB


@dataclass(frozen=True)
class Trainer:
    layers: int
    sequences: int
    reserved_gib: int
    width: int = 4096
    vocabulary: int = 32000
    cooperates: bool = True
    has_neighbour: bool = True

    def start(self, bench: Benchmark) -> Job:
        shape = Trainer(1, 1, 0, 128, 256, has_neighbour=False) if bench.is_simulated else self
        flags = {
            "layers": shape.layers,
            "width": shape.width,
            "vocabulary": shape.vocabulary,
            "sequences": shape.sequences,
            "reserve": shape.reserved_gib * GIB,
            "directory": bench.disk / "async",
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        command = script("stall_job", *words, *["--cooperate"] * self.cooperates)
        job = bench.start(command, run=["--track"]).wait_ready()
        if shape.has_neighbour:
            bench.start(script("neighbour_job", LEFT_FREE)).wait_ready()
        return job


def ask(job: Job, question: signal.Signals = signal.SIGUSR1) -> dict[str, float]:
    before = len(job.lines("report"))
    os.kill(job.pid, question)
    wait_until(lambda: len(job.lines("report")) > before or not job.alive(), "a report", 400)
    if not job.alive():
        raise RuntimeError(f"the job has ended: {job.log.read_text().splitlines()[-1]}")
    figures: dict[str, float] = json.loads(job.lines("report")[-1][2])
    return figures


def note(bench: Benchmark, figures: dict[str, float]) -> None:
    for key, value in figures.items():
        bench.samples[key].append(value)


def with_ckpt(bench: Benchmark, job: Job) -> None:
    snapshot = bench.disk / "snapshot"
    for _ in bench.long_runs:
        before = ask(job)
        size = bench.save("save", job, snapshot)["stored_bytes"]
        after = ask(job)
        shutil.rmtree(snapshot)
        held = {key: before[key] for key in ("reserved", "free")}
        note(bench, after | held | {"size": size, "size against live": size / after["live"]})


def with_async_save(bench: Benchmark, job: Job) -> None:
    """It comes last, since its pinned buffer would be in ckpt's snapshots."""
    for _ in bench.long_runs:
        note(bench, ask(job, signal.SIGUSR2))


def needs(gpu: int, ram: int, disk: int) -> Needs:
    return Needs(gpu, ram, disk, modules=("torch", "transformers"))


MEDIUM = Trainer(5, 16, 37, vocabulary=40000)
WORKLOADS = [
    Workload(
        Trainer(2, 2, 0, 1024, 32000, cooperates=False, has_neighbour=False).start,
        20,
        needs(4, 8, 4),
        [Measurement("small", with_ckpt, 6), Measurement("small-async", with_async_save, 5)],
    ),
    Workload(
        replace(MEDIUM, cooperates=False).start,
        17,
        needs(42, 48, 32),
        [Measurement("plain", with_ckpt, 30)],
    ),
    Workload(
        MEDIUM.start,
        17,
        needs(42, 48, 18),
        [Measurement("torch", with_ckpt, 17), Measurement("torch-async", with_async_save, 30)],
    ),
    Workload(
        Trainer(16, 4, 64).start,
        18,
        needs(70, 72, 42),
        [Measurement("full", with_ckpt, 38), Measurement("full-async", with_async_save, 80)],
    ),
]
