"""Times ckpt beside the stock way on a real GPU, and prints a table. Run it as root.

Whole commands are timed. A save ends when the data is durable and the job gone; a restore from
disk starts with a cold page cache. The job's output is checked after every cycle.

With --against, the baseline is another ckpt tree instead, and only the reference job is used.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import disk
from harness import GIB, Job, number_in, torch_job, wait_until
from report import Report, heading, make_parser, row
from stock import Stock


class Bench(Report):
    def __init__(self, tree: Path) -> None:
        super().__init__(tree)
        self._stock = Stock.installed_with(tree)

    def cycle(self, job: Job, place: str, directory: Path, way: str) -> None:
        """`way` is "stock" or "auto"."""
        snapshot = directory / "snapshot"
        name = f"{place} {way}"

        def save() -> None:
            if way == "stock":
                with self.timed(f"{name} save"):
                    self._stock.save(job.pid, snapshot)
            else:
                flags = ["--pid", job.pid, "--to", snapshot, "--stop"]
                self.ckpt(f"{name} save", "save", *flags)

        def restore() -> None:
            if way == "stock":
                with self.timed(f"{name} restore"):
                    self._stock.restore(job.pid, snapshot)
            else:
                self.ckpt(f"{name} restore", "restore", "--from", snapshot)

        save()
        job.reap()
        self.samples[f"{name} size"].append(sum(f.stat().st_size for f in snapshot.iterdir()))
        if place == "disk":
            disk.drop_page_cache()
        restore()
        job.check()
        shutil.rmtree(snapshot)

    def reference_round(self, job: Job, places: dict[str, Path]) -> None:
        for place, directory in places.items():
            for way in ("stock", "auto"):
                self.cycle(job, place, directory, way)
        snapshot = places["disk"] / "snapshot"
        result = self.ckpt("plain save", "save", "--pid", job.pid, "--to", snapshot)
        self.samples["pause"].append(result["paused_seconds"])
        job.check()
        shutil.rmtree(snapshot)

    def ram_round(self, job: Job) -> None:
        with self.timed("ram stock"):
            self._stock.suspend(job.pid)
            self._stock.resume(job.pid)
        job.check()
        # The second cycle uses the buffer that the first kept, and then frees it.
        for name, flags in (("ram first", ["--keep-buffer"]), ("ram kept", [])):
            with self.timed(name):
                self.ckpt(f"{name} suspend", "suspend", "--pid", job.pid, *flags)
                self.ckpt(f"{name} resume", "resume", "--pid", job.pid)
            job.check()
        wait_until_freed(job)
        alias = [
            str(self.tree / "libexec/ckpt/bin/cuda-checkpoint"),
            "--toggle",
            "--pid",
            str(job.pid),
        ]
        with self.timed("ram alias"):
            for _ in range(2):
                subprocess.run(alias, check=True)
        job.check()
        wait_until_freed(job)


def wait_until_freed(job: Job) -> None:
    status = f"/proc/{job.pid}/status"
    wait_until(lambda: number_in(status, "RssAnon") * 1024 < 4 * GIB, "RAM to be freed")


def print_table(bench: Report) -> None:
    median = {name: bench.median(name) for name in bench.samples}
    cell, limits = bench.cell, bench.limits

    def speed(label: str, baseline: str, name: str) -> None:
        gain = median[baseline] / median[name]
        stage = limits.get(name) or limits.get(f"{name} suspend", "")
        row(label, cell(baseline), cell(name), f"{gain:.1f}x", stage)

    heading("", "Baseline", "ckpt", "Result", "Limited by")
    for place in ("disk", "tmpfs"):
        for step in ("save", "restore"):
            speed(f"{place}: {step}", f"{place} stock {step}", f"{place} auto {step}")
    sizes = "disk stock size", "disk auto size"
    share = f"{median[sizes[1]] / median[sizes[0]]:.2f}"
    row("disk: snapshot size", *(cell(n, "GiB", GIB) for n in sizes), share, "")
    row("pause of a plain save", "", cell("pause"), "", "")
    speed("32 GiB in RAM, first use", "ram stock", "ram first")
    speed("32 GiB in RAM, buffer kept", "ram stock", "ram kept")
    speed("32 GiB in RAM, through `cuda-checkpoint`", "ram stock", "ram alias")


def against_stock(
    options: argparse.Namespace, places: dict[str, Path], stack: contextlib.ExitStack
) -> None:
    bench = Bench(options.tree)
    reference = Job(torch_job("llama"), places["disk"] / "reference.log")
    stack.callback(reference.end)
    big = Job(torch_job("random", "32"), places["disk"] / "random.log")
    stack.callback(big.end)
    reference.wait_ready()
    big.wait_ready()
    # The driver's self-test runs once per host, and is no part of a save.
    for command in ("suspend", "resume"):
        bench.ckpt("warm-up", command, "--pid", reference.pid)
    for _ in range(options.runs):
        bench.reference_round(reference, places)
        bench.ram_round(big)
        if options.json:
            options.json.write_text(json.dumps(bench.samples, indent=1))
    print_table(bench)


class Contender(Report):
    """One of two trees that are compared. Each has its own job, so that it meets its own agent."""

    def __init__(self, tree: Path, job: Job) -> None:
        super().__init__(tree)
        self.job = job

    def stop_and_restore(self, place: str, directory: Path) -> None:
        snapshot = directory / "snapshot"
        self.ckpt(f"{place}: save", "save", "--pid", self.job.pid, "--to", snapshot, "--stop")
        self.job.reap()
        if place == "disk":
            evict(snapshot)
        self.ckpt(f"{place}: restore", "restore", "--from", snapshot)
        self.job.check()
        shutil.rmtree(snapshot)

    def plain_save(self, directory: Path) -> None:
        snapshot = directory / "snapshot"
        result = self.ckpt("plain save", "save", "--pid", self.job.pid, "--to", snapshot)
        self.samples["pause of a plain save"].append(result["paused_seconds"])
        self.job.check()
        shutil.rmtree(snapshot)

    def ram_cycle(self, name: str, *flags: str) -> None:
        with self.timed(name):
            self.ckpt(f"{name}: suspend", "suspend", "--pid", self.job.pid, *flags)
            self.ckpt(f"{name}: resume", "resume", "--pid", self.job.pid)
        self.job.check()


def evict(snapshot: Path) -> None:
    """Drops a durable snapshot from the page cache, and leaves the jobs' libraries there."""
    for path in snapshot.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def against_tree(
    options: argparse.Namespace, places: dict[str, Path], stack: contextlib.ExitStack
) -> None:
    jobs = []
    for name in ("other", "this"):
        jobs.append(Job(torch_job("llama"), places["disk"] / f"{name}.log"))
        stack.callback(jobs[-1].end)
    other = Contender(options.against, jobs[0].wait_ready())
    this = Contender(options.tree, jobs[1].wait_ready())
    # The trees take turns at each step, and turns at going first, so that drift hits both alike.
    orders = [(other, this) if run % 2 == 0 else (this, other) for run in range(options.runs)]

    # The first cycle pays for the self-test and the buffer, and the last frees the buffer.
    for contender in (other, this):
        contender.ram_cycle("warm-up", "--keep-buffer")
    for order in orders:
        for contender in order:
            contender.ram_cycle("in RAM, buffer kept", "--keep-buffer")
    for contender in (other, this):
        contender.ram_cycle("freeing")
        wait_until_freed(contender.job)

    for order in orders:
        for place, directory in places.items():
            for contender in order:
                contender.stop_and_restore(place, directory)
        for contender in order:
            contender.plain_save(places["disk"])
        if options.json:
            samples = {"other": other.samples, "this": this.samples}
            options.json.write_text(json.dumps(samples, indent=1))

    heading("", str(other.tree), str(this.tree), "Ratio")
    cycles = [f"{place}: {step}" for place in places for step in ("save", "restore")]
    for name in (*cycles, "pause of a plain save", "in RAM, buffer kept"):
        ratio = this.median(name) / other.median(name)
        row(name, other.cell(name), this.cell(name), f"{ratio:.2f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--json", type=Path, help="also write every sample here")
    parser.add_argument(
        "--against",
        type=lambda path: Path(path).absolute(),
        metavar="TREE",
        help="compare with this build or install tree instead of with stock",
    )
    options = parser.parse_args()
    if options.against and not (options.against / "bin/ckpt").exists():
        parser.error(f"{options.against} has no bin/ckpt")
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"], check=True)

    with contextlib.ExitStack() as stack:
        places = {
            name: Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            for name, parent in (("disk", options.disk), ("tmpfs", options.tmpfs))
        }
        compare = against_tree if options.against else against_stock
        compare(options, places, stack)


if __name__ == "__main__":
    main()
