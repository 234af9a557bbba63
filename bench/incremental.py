"""What `save --parent` costs beside a full save, once and in a long series. Run it as root.

Every snapshot that counts is restored, from a cold page cache, and the job checked.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import disk
from harness import GIB, Job, memory_job, torch_job
from report import Report, heading, make_parser, row


class Bench(Report):
    def cycle(self, name: str, job: Job, snapshot: Path, parent: Path | None) -> None:
        flags: list[object] = ["--parent", parent] if parent else []
        saved = self.ckpt(
            f"{name} save", "save", "--pid", job.pid, "--to", snapshot, "--stop", *flags
        )
        self.samples[f"{name} size"].append(saved["stored_bytes"])
        self.samples[f"{name} added"].append(saved["own_bytes"])
        job.reap()
        if parent:
            shutil.rmtree(parent)
        self.restore(name, job, snapshot)

    def restore(self, name: str, job: Job, snapshot: Path) -> None:
        disk.drop_page_cache()
        self.ckpt(f"{name} restore", "restore", "--from", snapshot)
        job.check()

    def second(self, job: Job, directory: Path, is_reference: bool) -> None:
        self.cycle("full", job, directory / "first", None)
        if not is_reference:  # whose check is more inference
            job.change()
        self.cycle("second", job, directory / "second", directory / "first")
        shutil.rmtree(directory / "second")

    def series(self, job: Job, directory: Path, length: int, runs: int) -> None:
        for number in range(1, length + 1):
            job.change()
            parent = directory / str(number - 1) if number > 1 else None
            self.cycle("series", job, directory / str(number), parent)
        self.cycle("fresh", job, directory / "fresh", None)
        self.samples["last size"] = self.samples["series size"][-1:]
        self.samples["fresh restore"].clear()
        for _ in range(runs):
            for name, snapshot in (("last", str(length)), ("fresh", "fresh")):
                job.end()
                self.restore(name, job, directory / snapshot)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--reference", action="store_true", help="the GPU job, and no series")
    parser.add_argument("--mebibytes", type=int, default=2000)
    parser.add_argument("--length", type=int, default=50)
    options = parser.parse_args()
    bench = Bench(options.tree)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.disk)))
        command = torch_job("llama") if options.reference else memory_job(options.mebibytes)
        job = Job(command, directory / "job.log")
        stack.callback(job.end)
        job.wait_ready()
        for _ in range(options.runs):
            bench.second(job, directory, options.reference)
        if not options.reference:
            bench.series(job, directory, options.length, options.runs)

    def compare(label: str, baseline: str, name: str, *unit: str) -> None:
        cells = [bench.cell(n, "GiB", GIB) if unit else bench.cell(n) for n in (baseline, name)]
        row(label, *cells, f"{bench.ratio(name, baseline):.2f}")

    heading("", "Full snapshot", "With `--parent`", "Ratio")
    compare("second snapshot: bytes added", "full size", "second added", "GiB")
    compare("second snapshot: `save --stop`", "full save", "second save")
    if not options.reference:
        compare(f"last of {options.length}: size", "fresh size", "last size", "GiB")
        compare(f"last of {options.length}: restore", "fresh restore", "last restore")
        print(f"\nThe biggest of the series: {max(bench.samples['series size']) / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
