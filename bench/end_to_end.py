"""Times ckpt beside the stock way on a real GPU, and prints a table. Run it as root.

Whole commands are timed. A save ends when the data is durable and the job gone; a restore from
disk starts with a cold page cache. The job's output is checked after every cycle.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import disk
from harness import GIB, Job, adopt_orphans, number_in, torch_job, wait_until
from stock import Stock

Samples = dict[str, list[float]]


class Bench:
    def __init__(self, tree: Path) -> None:
        self._ckpt = tree / "bin/ckpt"
        bundled = tree / "libexec/ckpt/criu/criu"
        self._stock = Stock(bundled if bundled.exists() else Path(shutil.which("criu") or "criu"))
        self.samples: Samples = defaultdict(list)
        self.limits: dict[str, str] = {}

    def ckpt(self, name: str, *arguments: object) -> dict[str, Any]:
        command = [str(word) for word in (self._ckpt, *arguments, "--json", "--quiet")]
        with self.timed(name):
            result: dict[str, Any] = json.loads(subprocess.check_output(command))
        self.limits[name] = result["limited_by"]
        return result

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.samples[name].append(time.monotonic() - start)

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
        status = f"/proc/{job.pid}/status"
        wait_until(lambda: number_in(status, "RssAnon") * 1024 < 4 * GIB, "RAM to be freed")


def print_table(samples: Samples, limits: dict[str, str]) -> None:
    median = {name: statistics.median(values) for name, values in samples.items()}

    def cell(name: str, unit: str = "s", scale: float = 1) -> str:
        low, high = min(samples[name]) / scale, max(samples[name]) / scale
        return f"{median[name] / scale:.2f} {unit} ({low:.2f} to {high:.2f})"

    def row(*cells: str) -> None:
        print("| " + " | ".join(cells) + " |")

    def speed(label: str, baseline: str, name: str, target: float) -> None:
        gain = median[baseline] / median[name]
        stage = limits.get(name) or limits[f"{name} suspend"]
        row(label, cell(baseline), cell(name), f"{gain:.1f}x", f"{target}x", stage)

    row("", "Baseline", "ckpt", "Result", "Target", "Limited by")
    print("|---" * 6 + "|")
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

    print()
    row("`--compress`", "`auto`", "`always`", "`never`", "`auto` against the better")
    print("|---" * 5 + "|")
    for place in ("disk", "tmpfs"):
        for step in ("save", "restore"):
            names3 = [f"{place} {way} {step}" for way in ("auto", "always", "never")]
            excess = median[names3[0]] / min(median[name] for name in names3[1:]) - 1
            row(f"{place}: {step}", *map(cell, names3), f"{excess:+.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tree", type=Path, default=Path(__file__).parents[1] / "build/release")
    parser.add_argument("--disk", type=Path, default=Path("/var/tmp"))
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every sample here")
    options = parser.parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"], check=True)
    adopt_orphans()
    bench = Bench(options.tree.absolute())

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
    print_table(bench.samples, bench.limits)


if __name__ == "__main__":
    main()
