"""Times `save --stop` and `restore` on disk beside the disk's own ceiling. Run it as root.

The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
Whole commands are timed, and a restore starts with a cold page cache.
"""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import disk
from harness import GIB, Job, memory_job, torch_job
from report import Report, heading, make_parser, row

WAYS = ("auto", "always", "never")
STEPS = ("save", "restore")


class Bench(Report):
    def __init__(self, tree: Path, job: Job, directory: Path, traces: Path | None) -> None:
        super().__init__(tree)
        self._job, self._directory, self._traces = job, directory, traces

    def trace(self, name: str) -> list[object]:
        return ["--trace", self._traces / f"{name}.json"] if self._traces else []

    def cycle(self, name: str, to: Path, *flags: object, key: Sequence[object] = ()) -> int:
        """Returns the stored bytes."""
        flags = (
            "--pid",
            self._job.pid,
            "--to",
            to,
            "--stop",
            *flags,
            *key,
            *self.trace(f"{name}-save"),
        )
        saved = self.ckpt(f"{name} save", "save", *flags)
        self.samples[f"{name} pause"].append(saved["paused_seconds"])
        self._job.reap()
        disk.drop_page_cache()
        self.ckpt(f"{name} restore", "restore", "--from", to, *key, *self.trace(f"{name}-restore"))
        self._job.check()
        return int(saved["stored_bytes"])

    def round(self, ways: list[str]) -> None:
        ceilings = dict(zip(STEPS, disk.ceiling(self._directory, 4 * GIB), strict=True))
        full, child = self._directory / "full", self._directory / "child"
        for way in ways:
            stored = self.cycle(way, full, "--compress", way)
            if way == "auto":
                for step, ceiling in ceilings.items():
                    self.samples[f"ceiling {step}"].append(ceiling)
                    share = stored / ceiling / self.samples[f"auto {step}"][-1]
                    self.samples[f"share {step}"].append(share)
                self.cycle("incremental", child, "--parent", full)
                shutil.rmtree(child)
            shutil.rmtree(full)


def print_tables(bench: Bench, ways: list[str]) -> None:
    heading("", "The disk's ceiling", "Whole command", "Share of the ceiling")
    for step in STEPS:
        ceiling = bench.cell(f"ceiling {step}", "GB/s", 1e9)
        row(step, ceiling, bench.cell(f"auto {step}"), bench.cell(f"share {step}", ""))
    row("the host's first save", "", bench.cell("first save"), "")
    print()
    heading("", "Full", "With `--parent`", "Ratio")
    names = "auto pause", "incremental pause"
    row("pause of `save --stop`", *map(bench.cell, names), f"{bench.ratio(*names[::-1]):.2f}")
    others = [way for way in ways if way != "auto"]
    if others:
        print()
        heading("`--compress`", *(f"`{way}`" for way in others), "`auto` against the better")
        for step in STEPS:
            excess = max(bench.ratio(f"auto {step}", f"{way} {step}") for way in others) - 1
            row(step, *(bench.cell(f"{way} {step}") for way in others), f"{excess:+.0%}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--host-only", type=int, metavar="MIB")
    parser.add_argument("--against", nargs="*", choices=WAYS[1:], default=WAYS[1:])
    parser.add_argument("--traces", type=Path, help="keep the last run's traces in this directory")
    options = parser.parse_args()
    ways = ["auto", *options.against]
    with tempfile.TemporaryDirectory(dir=options.disk) as directory:
        command = memory_job(options.host_only) if options.host_only else torch_job("llama")
        job = Job(command, Path(directory, "job.log"))
        bench = Bench(options.tree, job, Path(directory), options.traces)
        try:
            job.wait_ready()
            # Once on a host, ckpt tests the driver and reads the job's libraries.
            bench.cycle("first", Path(directory, "first"))
            shutil.rmtree(Path(directory, "first"))
            for _ in range(options.runs):
                bench.round(ways)
        except KeyboardInterrupt:
            if f"{ways[-1]} restore" not in bench.samples:
                raise
            print("Interrupted; these are the runs so far.\n")
        finally:
            job.end()
    print_tables(bench, ways)


if __name__ == "__main__":
    main()
