"""Times commands, and prints what was measured as Markdown."""

import argparse
import contextlib
import json
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import adopt_orphans


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    built = Path(__file__).parents[1] / "build/release"
    parser.add_argument("--tree", type=lambda path: Path(path).absolute(), default=built)
    parser.add_argument("--disk", type=Path, default=Path("/var/tmp"))
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--runs", type=int, default=3)
    return parser


class Report:
    def __init__(self, tree: Path) -> None:
        adopt_orphans()
        self.tree = tree
        self.program = tree / "bin/ckpt"
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.limits: dict[str, str] = {}

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.samples[name].append(time.monotonic() - start)

    def ckpt(self, name: str, *arguments: object, prefix: Sequence[str] = ()) -> dict[str, Any]:
        command = [str(word) for word in (*prefix, self.program, *arguments, "--json", "--quiet")]
        with self.timed(name):
            result: dict[str, Any] = json.loads(subprocess.check_output(command))
        self.limits[name] = result.get("limited_by", "")
        return result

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


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |")


def heading(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")
