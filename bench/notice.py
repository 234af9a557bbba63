"""Times `ckpt run --to` from a notice to its exit, beside a `save --stop` of the same job.

The notice comes at each fifth of a round, and between two rounds. Each run has a new series, so
that no save has a parent but the one between the rounds. The job is Hugging Face's Trainer, with
DataLoader workers and its files.
"""

import os
import signal
import statistics
import sys
import time

from benchmark import Benchmark, json_lines
from harness import SUPPORT, Job, unique_name, wait_until
from plan import Needs, alone

PREEMPTED = 75
FRACTIONS = (0.0, 0.2, 0.4, 0.6, 0.8)
# The imports take longer than all the rest, so the trainers do them side by side.
IMPORT_THEN_TRAIN = f"""
import os, sys
sys.path.insert(0, {str(SUPPORT)!r})
import training_jobs
from transformers import Trainer
print(os.getpid(), "imported", flush=True)
open("turn").read()
training_jobs.to_the_end()
"""


class Trainer:
    """Waits for its turn, off the GPU, in a directory of its own."""

    def __init__(self, bench: Benchmark, is_supervised: bool) -> None:
        self._bench = bench
        self._home = home = bench.disk / unique_name()
        home.mkdir()
        for pipe in ("turn", "gate"):
            os.mkfifo(home / pipe)
        self._files = ["--files", str(home / "out")]
        # The first round waits for the job to be ready. Later ones are left to the notice.
        hook = "[ -e begun ] || { read line <gate; touch begun; }"
        series = ["--to", str(home / "series"), "--every", "3s", "--json", "--before", hook]
        flags = ["--track", *(series + self._files) * is_supervised]
        command = bench.under_run(flags, [sys.executable, "-c", IMPORT_THEN_TRAIN])
        self._job = bench.start(["env", f"--chdir={home}", *command])

    def wait_until_imported(self) -> None:
        wait_until(
            lambda: self._job.lines("imported") or not self._job.alive(), "imports", 400, 0.1
        )

    def _train(self) -> Job:
        (self._home / "turn").write_text("")
        return self._job.wait_ready()

    def time_stop(self, name: str) -> None:
        self._bench.stop(name, self._train(), self._home / "snapshot", *self._files)

    def time_notice(self, name: str, delay: float | None) -> float:
        """It comes `delay` into the first round, or else after that. Returns the round's length."""
        bench, run = self._bench, self._train()
        (self._home / "gate").write_text("\n")
        wait_until((self._home / "begun").exists, "the first round")
        if delay is None:
            wait_until(lambda: json_lines(run), "a round", 60)
        time.sleep(0.5 if delay is None else delay)
        with bench.timed(name):
            os.kill(run.pid, signal.SIGTERM)
            status = os.waitstatus_to_exitcode(os.waitpid(run.pid, 0)[1])
        if status != PREEMPTED:
            raise RuntimeError(f"ckpt run exited with {status} at a notice {name}")
        # To tell afterwards where a slow one has spent its time.
        for number, save in enumerate(json_lines(run), 1):
            for phase, seconds in save["phases"].items():
                bench.samples[f"{name}, save {number}: {phase}"].append(seconds)
        bench.ask("verify", self._home / "series")
        # Without its hook's time.
        return float(sum(json_lines(run)[0]["phases"].values()))


def at_each_moment(bench: Benchmark) -> None:
    moments = {f"{part:.0%} into a round": part for part in FRACTIONS}
    for _ in bench.long_runs:
        plain = [Trainer(bench, is_supervised=False) for _ in range(3)]
        supervised = [Trainer(bench, is_supervised=True) for _ in range(1 + len(moments))]
        for trainer in plain + supervised:
            trainer.wait_until_imported()
        # Once on a host, ckpt reads the job's libraries.
        plain.pop().time_stop("first")
        plain.pop().time_stop("stop")
        round_seconds = supervised.pop().time_notice("between rounds", None)
        for name, fraction in moments.items():
            supervised.pop().time_notice(name, fraction * round_seconds)
        plain.pop().time_stop("stop")
    all_ = [bench.samples[name] for name in ("between rounds", *moments)]
    bench.samples["worst"] = max(all_, key=statistics.median)


NEEDS = Needs(gpu=2, ram=16, disk=16, modules=("torch", "transformers", "accelerate"))
WORKLOADS = [alone("trainer", at_each_moment, 45, NEEDS)]
