"""The terms in which a part of the benchmark says what it measures, and what it needs for that."""

import importlib.util
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmark import Benchmark
from harness import GIB, number_in


@dataclass(frozen=True)
class Needs:
    """Sizes are in GiB. A simulation has small jobs, and asks only for modules and programs."""

    gpu: int = 0
    ram: int = 0
    disk: int = 0
    modules: Sequence[str] = ()
    programs: Sequence[str] = ()
    # Those that a simulation does without.
    gpu_modules: Sequence[str] = ()

    def lacking(self, bench: Benchmark, gpu_gib: float) -> list[str]:
        modules = [*self.modules, *(() if bench.is_simulated else self.gpu_modules)]
        found = [name for name in modules if not importlib.util.find_spec(name)]
        found += [name.rpartition("/")[2] for name in self.programs if not shutil.which(name)]
        room = {
            "GPU memory": (self.gpu, gpu_gib),
            "free RAM": (self.ram, number_in("/proc/meminfo", "MemAvailable") * 1024 / GIB),
            "free disk": (self.disk, shutil.disk_usage(bench.options.disk).free / GIB),
        }
        for what, (needed, present) in room.items():
            if needed > present and not bench.is_simulated:
                found.append(f"{needed} GiB of {what} (the host has {int(present)})")
        return found


@dataclass(frozen=True)
class Measurement:
    """`take` gets what its workload has started. Unless it is the last, it leaves that running."""

    name: str
    take: Callable[[Benchmark, Any], object]
    # About what it takes on an H100 host with three runs. Its time limit follows from this.
    seconds: float
    needs: Needs = field(default_factory=Needs)


@dataclass(frozen=True)
class Workload:
    """Jobs that are slow to start, and so serve several measurements in a row."""

    start: Callable[[Benchmark], Any]
    seconds: float
    needs: Needs
    measurements: Sequence[Measurement]


def alone(name: str, take: Callable[[Benchmark], object], seconds: float, needs: Needs) -> Workload:
    """A measurement that starts its own jobs."""
    measurement = Measurement(name, lambda bench, _: take(bench), seconds)
    return Workload(lambda _: None, 0, needs, [measurement])


def llama(layers: int, *flags: str) -> Callable[[Benchmark], Any]:
    """Starts one under `ckpt run` with those flags."""
    return lambda bench: bench.start(bench.llama(layers), flags).wait_ready()


def pytorch(gpu: int, ram: int = 0, disk: int = 0) -> Needs:
    return Needs(gpu, ram, disk, gpu_modules=("torch", "transformers"))
