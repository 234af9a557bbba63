"""How every measurement starts jobs and times ckpt.

Importing this puts tests/support on the path, so it comes before the modules that are there.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).parents[1] / "tests/support"))

from harness import SOURCE, Job, criu_of, torch_job, unique_name
from minio import Minio, without_aws
from stock import Stock

BUILD = Path(os.environ.get("CKPT_BUILD", SOURCE / "build/release"))
# The layers of each Llama. It has about 1, 7.4, 33 or 70 GiB on the GPU.
SMALL, REFERENCE, LARGE, HUGE = 1, 16, 80, 178
Result = dict[str, Any]


def absolute(path: str | Path) -> Path:
    return Path(path).absolute()


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--tree", type=absolute, default=absolute(BUILD), help="an optimised build or installation"
    )
    return parser


def json_lines(job: Job) -> list[Result]:
    """The result of each save that a `ckpt run --to --json` has finished."""
    lines = job.log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines if line.startswith('{"ok":true')]


class Benchmark(contextlib.ExitStack):
    """The samples of one ckpt, by name. It lives in a worker, which ends all that it has started.

    `disk` and `tmpfs` are empty at the start of each measurement, and the stack is closed at its
    end. Jobs outlast that.
    """

    def __init__(self, options: argparse.Namespace, scratch: Path, tree: Path) -> None:
        super().__init__()
        self.options = options
        self.is_simulated: bool = options.simulate
        self.runs = range(options.runs)
        # For what takes a quarter of a minute or more each time.
        self.long_runs = range((options.runs + 2) // 3)
        self.tree = tree
        self.program = tree / "bin/ckpt"
        self.scratch = scratch
        self.disk, self.tmpfs = scratch / "disk", Path("/dev/shm/snapshots")
        self.traces: Path | None = None
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.limits: dict[str, str] = {}

    # Jobs and servers

    def under_run(self, flags: Sequence[str], command: Sequence[object]) -> list[str]:
        return [str(word) for word in (self.program, "run", *flags, "--", *command)]

    def start(self, command: Sequence[object], run: Sequence[str] | None = None) -> Job:
        """Does not wait for it to be ready. With `run`, under `ckpt run` with those flags."""
        command = command if run is None else self.under_run(run, command)
        return Job(command, self.scratch / f"{unique_name()}.log")

    def llama(self, layers: int) -> list[str]:
        if self.is_simulated:
            sizes = ["--gpu-mem", f"{max(layers // 2, 2)}M", "--host-mem", "4M"]
            return [str(self.tree / "bin/sample_job"), *sizes]
        return torch_job("llama", layers)

    def make_key(self) -> Path:
        key = self.disk / f"{unique_name()}.key"
        self.ask("keygen", key)
        return key

    def serve_bucket(self, name: str) -> None:
        """On tmpfs. From now on, commands have its credentials and no others."""
        minio = Minio(self.tmpfs / "s3")
        self.callback(minio.stop)
        minio.make_bucket(name)
        environment = without_aws(dict(os.environ)) | minio.env
        os.environ.clear()
        os.environ.update(environment)

    def stock(self) -> Stock:
        return Stock(criu_of(self.tree))

    def drop_page_cache(self) -> None:
        """A simulation leaves it alone, since that would slow all else on the host."""
        if not self.is_simulated:
            os.sync()
            Path("/proc/sys/vm/drop_caches").write_text("3")

    # Commands

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.samples[name].append(time.monotonic() - start)

    def command(self, *arguments: object) -> list[str]:
        return [str(word) for word in (self.program, *arguments, "--json", "--quiet")]

    def trace_flags(self, name: str) -> list[str]:
        return ["--trace", f"{self.traces}.{name.replace(' ', '-')}.json"] if self.traces else []

    def ask(self, *arguments: object) -> Result:
        """Runs a command without timing it."""
        done = subprocess.run(self.command(*arguments), stdout=subprocess.PIPE, check=False)
        result: Result = json.loads(done.stdout or "{}")
        if done.returncode != 0:
            why = result.get("error", {}).get("message", "")
            raise RuntimeError(f"ckpt {arguments[0]} exited with {done.returncode}: {why}")
        return result

    def ckpt(self, name: str, *arguments: object) -> Result:
        """Notes its time as `name`, and for how long it paused the job as "`name` pause"."""
        with self.timed(name):
            result = self.ask(*arguments, *self.trace_flags(name))
        if "limited_by" in result:
            self.limits[name] = result["limited_by"]
        if "paused_seconds" in result:
            pause = result["paused_seconds"] + result.get("precopy_paused_seconds", 0)
            self.samples[f"{name} pause"].append(pause)
        return result

    def save(self, name: str, job: Job, to: object, *flags: object) -> Result:
        return self.ckpt(name, "save", "--pid", job.pid, "--to", to, *flags)

    def stop(self, name: str, job: Job, to: object, *flags: object) -> Result:
        result = self.save(name, job, to, "--stop", *flags)
        job.reap()
        return result

    def revive(self, name: str, job: Job, source: object, *flags: object) -> None:
        """The job must have ended. It then stands for the restored one."""
        job.pid = self.ckpt(name, "restore", "--from", source, *flags)["pid"]
        job.pids = [job.pid]

    def restore(self, name: str, job: Job, source: object, *flags: object) -> None:
        """Also checks the job, outside the timing."""
        self.revive(name, job, source, *flags)
        job.check()

    def swap(self, name: str, job: Job, *flags: str) -> None:
        """Times `suspend` and `resume` together."""
        with self.timed(name):
            self.ckpt(f"{name} suspend", "suspend", "--pid", job.pid, *flags)
            self.ckpt(f"{name} resume", "resume", "--pid", job.pid)
        job.check()
