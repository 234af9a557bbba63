"""Times `ckpt run --to` from a notice to its exit, beside a `save --stop` of the same job.

Run it as root. The notice comes at each fifth of a round, and between two rounds. Each run has a
new series, so that no save has a parent but the one between the rounds. The job is the reference
job, which needs a GPU; or one with that many MiB of host memory; or Hugging Face's Trainer with
DataLoader workers and its files, on the GPU if there is one.
"""

import json
import os
import signal
import time

from benchmark import Benchmark, heading, make_parser, reference_job
from harness import Job, script, unique_name, wait_until

PREEMPTED = 75
FRACTIONS = (0.0, 0.2, 0.4, 0.6, 0.8)
STOP = "`save --stop`"


class Notices(Benchmark):
    def prepare(self) -> None:
        self._flags = ["--track"] if self.options.track else []
        self._folder = str(self.disk / "store")
        self._round_seconds = 0.0
        self._job = reference_job(self.options)
        self._files: list[str] = []
        if self.options.trainer:
            self._job = ["env", f"--chdir={self.disk}", *script("training_jobs", "to_the_end")]
            self._files = ["--files", str(self.disk / "out")]
        if self.options.bucket:
            self.serve_bucket("bench")
            os.environ["CKPT_ENCRYPT_KEY"] = str(self.make_key())
            self._folder = "s3://bench"

    def remove(self, location: str) -> None:
        self.ckpt("delete", "delete", location)

    def time_stop(self, name: str) -> None:
        job = self.start(self._job, self._flags).wait_ready()
        to = f"{self._folder}/{unique_name()}"
        self.stop(name, job, to, *self._files)
        self._jobs.remove(job)
        self.remove(to)

    def time_notice(self, name: str, fraction: float | None) -> None:
        """Without `fraction`, it comes after the first round, which is timed."""
        to = f"{self._folder}/{unique_name()}"
        gate, begun = self.disk / "gate", self.disk / "begun"
        os.mkfifo(gate)
        # The first round waits for the job to be ready. Later ones are left to the notice.
        hook = f"[ -e {begun} ] || {{ read line <{gate}; touch {begun}; }}"
        flags = [*self._flags, "--to", to, "--every", "3s", "--json", "--before", hook]
        run = self.start(self._job, flags + self._files).wait_ready()
        gate.write_text("\n")
        wait_until(begun.exists, "the first round")
        if fraction is None:
            wait_until(lambda: saves_of(run), "a round", 600)
            self._round_seconds = saves_of(run)[0]
            time.sleep(0.5)
        else:
            time.sleep(fraction * self._round_seconds)
        with self.timed(name):
            os.kill(run.pid, signal.SIGTERM)
            status = os.waitstatus_to_exitcode(os.waitpid(run.pid, 0)[1])
        self._jobs.remove(run)
        if status != PREEMPTED:
            raise SystemExit(f"exit {status}:\n{run.log.read_text()}")
        self.ckpt("verify", "verify", to)
        self.remove(to)
        for file in (gate, begun):
            file.unlink(missing_ok=True)


def saves_of(run: Job) -> list[float]:
    """The time of each, without its hook's."""
    lines = run.log.read_text().split("\n")[:-1]
    results = [json.loads(line) for line in lines if line.startswith('{"ok":true')]
    return [sum(result["phases"].values()) for result in results]


def main() -> None:
    parser = make_parser(__doc__, host_only=True)
    parser.add_argument("--track", action="store_true")
    parser.add_argument("--trainer", action="store_true")
    parser.add_argument("--bucket", action="store_true", help="encrypted, on a MinIO on loopback")
    moments: dict[str, float | None] = {"Between two rounds": None}
    moments |= {f"{fraction:.0%} into a round": fraction for fraction in FRACTIONS}
    with Notices(parser.parse_args()) as bench:
        bench.prepare()
        # Once on a host, ckpt tests the driver and reads the job's libraries.
        bench.time_stop("first")
        for _ in bench.runs:
            bench.time_stop(STOP)
            for name, fraction in moments.items():
                bench.time_notice(name, fraction)
    heading("Notice", STOP, "From notice to exit", "Ratio")
    for name in moments:
        bench.ratio_row(name, STOP, name)


if __name__ == "__main__":
    main()
