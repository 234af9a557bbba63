"""Times `ckpt run --to` from a notice to its exit, beside a `save --stop` of the same job.

The notice comes at each fifth of a round, and between two rounds. Each run has a new series, so
that no save has a parent but the one between the rounds. The job is Hugging Face's Trainer, with
DataLoader workers and its files.
"""

import os
import signal
import statistics
import time

from benchmark import Benchmark, json_lines
from harness import script, unique_name, wait_until
from plan import Needs, alone

PREEMPTED = 75
FRACTIONS = (0.0, 0.2, 0.4, 0.6, 0.8)


class Notices:
    def __init__(self, bench: Benchmark) -> None:
        self._bench = bench
        self._round_seconds = 0.0
        self._job = ["env", f"--chdir={bench.disk}", *script("training_jobs", "to_the_end")]
        self._files = ["--files", str(bench.disk / "out")]

    def time_stop(self, name: str) -> None:
        job = self._bench.start(self._job, ["--track"]).wait_ready()
        self._bench.stop(name, job, self._bench.disk / unique_name(), *self._files)

    def time_notice(self, name: str, fraction: float | None) -> None:
        """Without `fraction`, it comes after the first round, which is timed."""
        bench = self._bench
        to, gate, begun = (bench.disk / name for name in (unique_name(), "gate", "begun"))
        os.mkfifo(gate)
        # The first round waits for the job to be ready. Later ones are left to the notice.
        hook = f"[ -e {begun} ] || {{ read line <{gate}; touch {begun}; }}"
        flags = ["--track", "--to", str(to), "--every", "3s", "--json", "--before", hook]
        run = bench.start(self._job, flags + self._files).wait_ready()
        gate.write_text("\n")
        wait_until(begun.exists, "the first round")
        if fraction is None:
            wait_until(lambda: json_lines(run), "a round", 60)
            # Without its hook's time.
            self._round_seconds = sum(json_lines(run)[0]["phases"].values())
            time.sleep(0.5)
        else:
            time.sleep(fraction * self._round_seconds)
        with bench.timed(name):
            os.kill(run.pid, signal.SIGTERM)
            status = os.waitstatus_to_exitcode(os.waitpid(run.pid, 0)[1])
        if status != PREEMPTED:
            raise RuntimeError(f"ckpt run exited with {status} at a notice {name}")
        # To tell afterwards where a slow one has spent its time.
        for number, save in enumerate(json_lines(run), 1):
            for phase, seconds in save["phases"].items():
                bench.samples[f"{name}, save {number}: {phase}"].append(seconds)
        bench.ask("verify", to)
        for file in (gate, begun):
            file.unlink(missing_ok=True)


def at_each_moment(bench: Benchmark) -> None:
    notices = Notices(bench)
    moments = {"between rounds": None} | {f"{part:.0%} into a round": part for part in FRACTIONS}
    # Once on a host, ckpt reads the job's libraries.
    notices.time_stop("first")
    for _ in bench.long_runs:
        notices.time_stop("stop")
        for name, fraction in moments.items():
            notices.time_notice(name, fraction)
    notices.time_stop("stop")
    bench.samples["worst"] = max((bench.samples[name] for name in moments), key=statistics.median)


NEEDS = Needs(gpu=2, ram=8, disk=16, modules=("torch", "transformers", "accelerate"))
WORKLOADS = [alone("trainer", at_each_moment, 140, NEEDS)]
