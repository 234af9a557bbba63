"""How every benchmark starts jobs, times ckpt, and prints what it measured as Markdown.

Importing this puts tests/support on the path, so it comes before the modules that are there.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).parents[1] / "tests/support"))

from harness import SOURCE, Job, adopt_orphans, criu_of, memory_job, torch_job, unique_name
from minio import Minio, without_aws
from network import Server
from stock import Stock

STEPS = ("save", "restore")
BUILD = SOURCE / "build/release"
Result = dict[str, Any]


def absolute(path: str) -> Path:
    return Path(path).absolute()


def make_parser(description: str | None, host_only: bool = False) -> argparse.ArgumentParser:
    """`host_only` offers a job without a GPU in place of the reference job."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tree", type=absolute, default=BUILD)
    parser.add_argument("--disk", type=Path, default=Path("/var/tmp"))
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every sample here")
    parser.add_argument("--traces", type=Path, help="keep the last run's traces in this directory")
    if host_only:
        parser.add_argument("--host-only", type=int, metavar="MIB")
    return parser


def reference_job(options: argparse.Namespace) -> list[str]:
    mebibytes = getattr(options, "host_only", None)
    return memory_job(mebibytes) if mebibytes else torch_job("llama")


def print_gpu() -> None:
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"], check=True)


def drop_page_cache() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


class Benchmark(contextlib.ExitStack):
    """The samples of one ckpt, by name. Its jobs, servers and directories end with it."""

    def __init__(self, options: argparse.Namespace, tree: Path | None = None) -> None:
        super().__init__()
        adopt_orphans()
        self.options = options
        self.runs = range(options.runs)
        self.tree: Path = tree or options.tree
        self.program = self.tree / "bin/ckpt"
        self.disk, self.tmpfs = (
            Path(self.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            for parent in (options.disk, options.tmpfs)
        )
        self.places = {"disk": self.disk, "tmpfs": self.tmpfs}
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.published: object = self.samples
        self.limits: dict[str, str] = {}
        self._jobs: list[Job] = []
        self.callback(self.end_jobs)
        self.callback(self.write_json)

    # Jobs and servers

    def under_run(self, flags: Sequence[str], command: Sequence[object]) -> list[str]:
        return [str(word) for word in (self.program, "run", *flags, "--", *command)]

    def start(self, command: Sequence[object], run: Sequence[str] | None = None) -> Job:
        """Does not wait for it to be ready. With `run`, under `ckpt run` with those flags."""
        command = command if run is None else self.under_run(run, command)
        job = Job(command, self.disk / f"{unique_name()}.log")
        self._jobs.append(job)
        return job

    def end_jobs(self) -> None:
        while self._jobs:
            self._jobs.pop().end()

    def make_key(self) -> Path:
        key = self.disk / f"{unique_name()}.key"
        self.ckpt("keygen", "keygen", key)
        return key

    def serve(self, key: Path, host: str = "127.0.0.1", prefix: Sequence[str] = ()) -> Server:
        command = [*prefix, self.program, "serve", "--allow-restore", "--key-file", key]
        server = Server(command, self.disk / "store", self.disk / "server.log", host)
        self.callback(server.stop)
        return server

    def serve_bucket(self, name: str) -> Minio:
        """On tmpfs. From now on, commands have its credentials and no others."""
        minio = Minio(self.tmpfs / "s3")
        self.callback(minio.stop)
        minio.make_bucket(name)
        environment = without_aws(dict(os.environ)) | minio.env
        os.environ.clear()
        os.environ.update(environment)
        return minio

    def stock(self) -> Stock:
        return Stock(criu_of(self.tree))

    # Commands

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.samples[name].append(time.monotonic() - start)

    def ckpt(self, name: str, *arguments: object, prefix: Sequence[str] = ()) -> Result:
        """Notes its time as `name`, and for how long it paused the job as "`name` pause"."""
        command = [*prefix, self.program, *arguments, "--json", "--quiet"]
        if self.options.traces:
            command += ["--trace", self.options.traces / f"{name.replace(' ', '-')}.json"]
        with self.timed(name):
            result: Result = json.loads(subprocess.check_output(list(map(str, command))))
        self.limits[name] = result.get("limited_by", "")
        if "paused_seconds" in result:
            pause = result["paused_seconds"] + result.get("precopy_paused_seconds", 0)
            self.samples[f"{name} pause"].append(pause)
        return result

    def save(self, name: str, job: Job, to: object, *flags: object) -> Result:
        return self.ckpt(name, "save", "--pid", job.pid, "--to", to, *flags)

    def stop(
        self, name: str, job: Job, to: object, *flags: object, prefix: Sequence[str] = ()
    ) -> Result:
        flags = ("--pid", job.pid, "--to", to, "--stop", *flags)
        result = self.ckpt(name, "save", *flags, prefix=prefix)
        job.reap()
        return result

    def restore(
        self, name: str, job: Job, source: object, *flags: object, prefix: Sequence[str] = ()
    ) -> None:
        """The job must have ended. It is checked, outside the timing."""
        self.ckpt(name, "restore", "--from", source, *flags, prefix=prefix)
        job.check()

    def cold_cycle(
        self, name: str, job: Job, to: Path, *flags: object, key: Sequence[object] = ()
    ) -> Result:
        """Times "`name` save", which ends the job, and "`name` restore" from a cold page cache."""
        saved = self.stop(f"{name} save", job, to, *flags, *key)
        drop_page_cache()
        self.restore(f"{name} restore", job, to, *key)
        return saved

    def swap(
        self, name: str, job: Job, *flags: str, meanwhile: Callable[[], object] = lambda: None
    ) -> Result:
        """Times `suspend` and `resume` together, and returns the result of the first."""
        with self.timed(name):
            result = self.ckpt(f"{name} suspend", "suspend", "--pid", job.pid, *flags)
            meanwhile()
            self.ckpt(f"{name} resume", "resume", "--pid", job.pid)
        job.check()
        return result

    def stock_swap(self, name: str, job: Job) -> None:
        stock = self.stock()
        with self.timed(name):
            stock.suspend(job.pid)
            stock.resume(job.pid)
        job.check()

    def migrate(self, name: str, job: Job, *flags: object, prefix: Sequence[str] = ()) -> None:
        """Checks the job where it has arrived, and ends it."""
        moved = self.ckpt(name, "migrate", "--pid", job.pid, *flags, prefix=prefix)
        job.reap()
        # Its PID may be another's by the time that this benchmark ends.
        self._jobs.remove(job)
        arrived = Job(moved["pid"], job.log)
        try:
            arrived.check()
        finally:
            arrived.end()

    # Figures

    def write_json(self) -> None:
        """Call it after each round of a run that may be killed for taking too long."""
        if self.options.json:
            self.options.json.write_text(json.dumps(self.published, indent=1))

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def ratio(self, name: str, other: str) -> float:
        return self.median(name) / self.median(other)

    def change(self, base: str, name: str) -> str:
        """Between the means, with its standard error."""
        before, after = self.samples[base], self.samples[name]
        error = sum(statistics.variance(one) / len(one) for one in (before, after)) ** 0.5
        mean = statistics.mean(before)
        return f"{statistics.mean(after) / mean - 1:+.1%} ± {error / mean:.1%}"

    def cell(self, name: str, unit: str = "s", scale: float = 1) -> str:
        low, high = min(self.samples[name]) / scale, max(self.samples[name]) / scale
        return f"{self.median(name) / scale:.2f} {unit} ({low:.2f} to {high:.2f})"

    def ratio_row(
        self, label: str, base: str, name: str, unit: str = "s", scale: float = 1
    ) -> None:
        cells = [self.cell(one, unit, scale) for one in (base, name)]
        row(label, *cells, f"{self.ratio(name, base):.2f}")

    def cost_row(self, label: str, base: str, name: str) -> None:
        cost = f"{self.ratio(name, base) - 1:+.1%}"
        row(label, self.cell(base), self.cell(name), cost, self.change(base, name))


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def heading(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")
