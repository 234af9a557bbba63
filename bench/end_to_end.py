"""Times ckpt beside the stock way on a real GPU, and prints a table. Run it as root.

Whole commands are timed. A save ends when the data is durable and the job gone; a restore from
disk starts with a cold page cache. The job's output is checked after every cycle.
"""

import contextlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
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
        """`way` is "stock", or a setting of --compress."""
        snapshot = directory / "snapshot"
        name = f"{place} {way}"

        def save() -> None:
            if way == "stock":
                with self.timed(f"{name} save"):
                    self._stock.save(job.pid, snapshot)
            else:
                flags = ["--pid", job.pid, "--to", snapshot, "--stop", "--compress", way]
                self.ckpt(f"{name} save", "save", *flags)

        def restore() -> None:
            if way == "stock":
                with self.timed(f"{name} restore"):
                    self._stock.restore(job.pid, snapshot)
            else:
                self.ckpt(f"{name} restore", "restore", "--from", snapshot)

        def run(step: Callable[[], None], direction: str) -> None:
            if name != "disk auto":
                return step()
            with disk.watching(directory) as rates:
                step()
            limit = self.samples[f"ceiling {direction}"][-1]
            self.samples[f"flowing {direction}"].append(disk.rate_while_flowing(rates, limit))

        run(save, "write")
        job.reap()
        self.samples[f"{name} size"].append(sum(f.stat().st_size for f in snapshot.iterdir()))
        if place == "disk":
            disk.drop_page_cache()
        run(restore, "read")
        job.check()
        shutil.rmtree(snapshot)

    def reference_round(self, job: Job, places: dict[str, Path]) -> None:
        write, read = disk.ceiling(places["disk"], 4 * GIB)
        self.samples["ceiling write"].append(write)
        self.samples["ceiling read"].append(read)
        for place, directory in places.items():
            for way in ("stock", "auto", "always", "never"):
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

    def speed(label: str, baseline: str, name: str, target: float) -> None:
        gain = median[baseline] / median[name]
        stage = limits.get(name) or limits.get(f"{name} suspend", "")
        row(label, cell(baseline), cell(name), f"{gain:.1f}x", f"{target}x", stage)

    heading("", "Baseline", "ckpt", "Result", "Target", "Limited by")
    for place, targets in (("disk", (3.5, 2.5)), ("tmpfs", (6, 6))):
        for step, target in zip(("save", "restore"), targets, strict=True):
            speed(f"{place}: {step}", f"{place} stock {step}", f"{place} auto {step}", target)
    for direction in ("write", "read"):
        names = f"ceiling {direction}", f"flowing {direction}"
        share = f"{median[names[1]] / median[names[0]]:.0%}"
        row(f"disk {direction} rate", *(cell(n, "GB/s", 1e9) for n in names), share, "90%", "")
    sizes = "disk stock size", "disk auto size"
    share = f"{median[sizes[1]] / median[sizes[0]]:.2f}"
    row("disk: snapshot size", *(cell(n, "GiB", GIB) for n in sizes), share, "0.60", "")
    row("pause of a plain save", "", cell("pause"), "", "2.5 s", "")
    speed("32 GiB in RAM, first use", "ram stock", "ram first", 6)
    speed("32 GiB in RAM, buffer kept", "ram stock", "ram kept", 10)
    speed("32 GiB in RAM, through `cuda-checkpoint`", "ram stock", "ram alias", 5)

    print()
    heading("`--compress`", "`auto`", "`always`", "`never`", "`auto` against the better")
    for place in ("disk", "tmpfs"):
        for step in ("save", "restore"):
            names3 = [f"{place} {way} {step}" for way in ("auto", "always", "never")]
            excess = median[names3[0]] / min(median[name] for name in names3[1:]) - 1
            row(f"{place}: {step}", *map(cell, names3), f"{excess:+.0%}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--json", type=Path, help="also write every sample here")
    options = parser.parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"], check=True)
    bench = Bench(options.tree)

    with contextlib.ExitStack() as stack:
        places = {
            name: Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            for name, parent in (("disk", options.disk), ("tmpfs", options.tmpfs))
        }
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


if __name__ == "__main__":
    main()
