"""Measures the figures of docs/performance.md, and adds them to a JSON file. Run it as root.

Without a NAME it runs all parts. A NAME is a part, such as "save", or one measurement, such as
"save.stock". bench/render.py then writes the tables and the chart.
"""

import argparse
import contextlib
import datetime
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import against
import interfaces
import memory
import nodes
import notice
import saving
import serving
import stall
import tracking
from benchmark import Benchmark, Result, absolute, make_parser
from figures import card, summary
from harness import GIB, SOURCE, adopt_orphans, number_in, script
from plan import Measurement, Needs, Workload, alone
from worker import Worker, interrupt_at_signals

Parts = Mapping[str, Sequence[Workload]]
# If time runs out, the last are the ones to go without.
PARTS: Parts = {
    "stall": stall.WORKLOADS,
    "save": saving.WORKLOADS,
    "memory": memory.WORKLOADS,
    "large": saving.LARGE_WORKLOADS,
    "vllm": serving.WORKLOADS,
    "notice": notice.WORKLOADS,
    "nodes": nodes.WORKLOADS,
    "tracking": tracking.WORKLOADS,
    "roomy": saving.ROOMY_WORKLOADS,
    "interfaces": interfaces.WORKLOADS,
}
# Any step may meet a cold page cache, or be the first on its host.
SLACK_SECONDS = 30


def warm_up(bench: Benchmark) -> None:
    """The driver's self-test and the compiling of the kernels happen once on a host."""
    job = bench.start(script("rewriting_job", "constant:2", "--gpu", "--rest", 0.001), ["--track"])
    bench.swap("warm-up", job.wait_ready())


WARM_UP = alone("driver", warm_up, 5, Needs(gpu=1))


def describe_host(is_simulated: bool) -> Result:
    gpu, driver, mebibytes = "simulated" if is_simulated else None, None, "0"
    query = ["--id=0", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    if not is_simulated:
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            answer = subprocess.check_output(["nvidia-smi", *query], text=True)
            gpu, driver, mebibytes = answer.strip().removesuffix(" MiB").split(", ")
    return {
        "gpu": gpu,
        "driver": driver,
        "gpu_gib": int(mebibytes) / 1024,
        "cores": len(os.sched_getaffinity(0)),
        "ram_gib": round(number_in("/proc/meminfo", "MemTotal") * 1024 / GIB),
        "kernel": os.uname().release,
    }


def open_results(options: argparse.Namespace) -> Result:
    """The figures of one file are all from one kind of host."""
    host = describe_host(options.simulate)
    if not options.json.exists():
        return {"simulated": options.simulate, "host": host, "measurements": {}}
    results: Result = json.loads(options.json.read_text())
    if (earlier := results["host"]["gpu"]) != host["gpu"]:
        sys.exit(f"{options.json} is from another GPU ({earlier}). Name a new file with --json.")
    return results


def set_environment(options: argparse.Namespace, scratch: Path, state: Path) -> None:
    paths = [SOURCE / "tools/python"]
    if not importlib.util.find_spec("transformers"):
        paths.append(SOURCE / ".deps/transformers")
    sys.path += map(str, paths)
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [os.getenv("PYTHONPATH"), *paths]))),
        "HF_HUB_OFFLINE": "1",
        "CKPT_STATE_DIR": str(state),
        "CKPT_SHARE_DIR": str(scratch / "share"),
    }
    if options.simulate:
        os.environ |= {"SIM_GPU_DIR": str(scratch / "gpu"), "CKPT_CACHE_DIR": str(state)}
        (scratch / "gpu").mkdir()


class Session:
    """Records how each measurement has ended, at once, so that a run cut short keeps the others."""

    def __init__(self, options: argparse.Namespace, results: Result, scratch: Path) -> None:
        self._options, self._results = options, results
        self._bench = Benchmark(options, scratch / "worker", options.tree)
        self._build = hashlib.sha256(self._bench.program.read_bytes()).hexdigest()[:12]
        self._last_end = time.monotonic()
        self._deadline: float = self._last_end + 60 * options.minutes
        self.has_failed = False

    def run(self, part: str, workload: Workload, wanted: Sequence[Measurement]) -> None:
        left = [one for one in wanted if self._can_take(part, workload, one)]
        # After a failure, the rest get new jobs.
        while left:
            if not self._has_time_for(left[0], workload.seconds):
                self._record(part, left.pop(0), {"state": "skipped", "reason": "no time was left"})
                continue
            with contextlib.closing(Worker(self._bench, workload, list(left))) as worker:
                report = worker.report(self._limit(workload.seconds))
                if report["state"] != "measured":
                    report["reason"] = f"its job did not start: {report['reason']}"
                    while left:
                        self._record(part, left.pop(0), report)
                while left and report["state"] == "measured" and self._has_time_for(left[0]):
                    report = worker.report(self._limit(left[0].seconds))
                    self._record(part, left.pop(0), report)

    def _can_take(self, part: str, workload: Workload, measurement: Measurement) -> bool:
        gpu_gib, needs = self._results["host"]["gpu_gib"], (workload.needs, measurement.needs)
        lacking = [what for one in needs for what in one.lacking(self._bench, gpu_gib)]
        if lacking:
            reason = f"it needs {' and '.join(lacking)}"
            self._record(part, measurement, {"state": "skipped", "reason": reason})
        return not lacking

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()

    def _has_time_for(self, measurement: Measurement, start_seconds: float = 0) -> bool:
        return self._time_left() >= start_seconds + measurement.seconds

    def _limit(self, usual_seconds: float) -> float:
        seconds = usual_seconds * len(self._bench.long_runs) + SLACK_SECONDS
        return float(min(seconds * self._options.patience, self._time_left()))

    def _record(self, part: str, measurement: Measurement, report: Result) -> None:
        name, state = f"{part}.{measurement.name}", report["state"]
        seconds, self._last_end = time.monotonic() - self._last_end, time.monotonic()
        print(f"{name}: {state}, {seconds:.0f} s. {report.get('reason', '')}".strip(), flush=True)
        self.has_failed |= state not in ("measured", "skipped")
        records = self._results["measurements"]
        if state != "skipped" or records.get(name, report)["state"] == "skipped":
            about = {"date": str(datetime.date.today()), "build": self._build}
            records[name] = report | about | {"seconds": round(seconds, 1)}
        draft = self._options.json.with_name(f"{self._options.json.name}.draft")
        draft.write_text(json.dumps(self._results, indent=1) + "\n")
        draft.replace(self._options.json)


def chosen(parts: Parts, names: Sequence[str]) -> Iterator[tuple[str, Workload, list[Measurement]]]:
    for part, workloads in parts.items():
        for workload in workloads:
            wanted = [m for m in workload.measurements if {part, f"{part}.{m.name}"} & set(names)]
            if wanted:
                yield part, workload, wanted


def parse(parts: Parts) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME")
    add("--list", action="store_true", help="show the parts, and about how long each takes")
    add("--json", type=absolute, default=absolute("figures.json"), help="default: figures.json")
    add("--disk", type=absolute, default=Path("/var/tmp"), help="default: /var/tmp")
    add("--runs", type=int, default=3, help="default: 3; long steps get a third as many")
    add("--minutes", type=float, default=25, help="start nothing that would end later; default: 25")
    add("--patience", type=float, default=2, help="scales each time limit; default: 2")
    add("--traces", type=absolute, metavar="DIR", help="keep the last trace of each command")
    add("--simulate", action="store_true", help="small jobs on the simulated driver")
    add("--against", type=absolute, metavar="TREE", help="compare with another build instead")
    options = parser.parse_args()
    known = {*parts, *(f"{p}.{m.name}" for p, _, all_ in chosen(parts, [*parts]) for m in all_)}
    for name in set(options.names) - known:
        parser.error(f"nothing is named {name}: see --list")
    if options.list:
        return options
    for tree in (options.tree, options.against):
        if tree and not (tree / "bin/ckpt").exists():
            parser.error(f"{tree} has no bin/ckpt")
    for directory in (options.disk, options.json.parent):
        if not directory.is_dir():
            parser.error(f"{directory} is no directory")
    if min(options.runs, options.minutes, options.patience) <= 0:
        parser.error("--runs, --minutes and --patience must be above 0")
    if "SIM_GPU_DIR" in os.environ and not options.simulate:
        parser.error("SIM_GPU_DIR is set, so the driver may be the simulated one: give --simulate")
    if os.geteuid() != 0:
        parser.error("run it as root")
    return options


def use_simulated_driver(tree: Path) -> None:
    """The baseline loads the driver in this process, whose search path is set at its start."""
    if os.environ.get("LD_LIBRARY_PATH") != (path := str(tree / "sim")):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_LIBRARY_PATH": path})


def main(parts: Parts = PARTS) -> None:
    options = parse(parts)
    if options.list:
        for part, workloads in parts.items():
            all_ = [one for workload in workloads for one in workload.measurements]
            seconds = sum(one.seconds for one in all_) + sum(one.seconds for one in workloads)
            print(f"{part:11}{seconds / 60:4.1f} minutes:", *(f"{part}.{one.name}" for one in all_))
        return
    if options.simulate:
        use_simulated_driver(options.tree)
    work = list(chosen(parts, options.names or ([] if options.against else [*parts])))
    if options.against:
        work += chosen({"against": against.WORKLOADS}, ["against"])
    if options.traces:
        options.traces.mkdir(parents=True, exist_ok=True)
    results = open_results(options)
    interrupt_at_signals()
    adopt_orphans()
    with contextlib.ExitStack() as stack:
        # ckpt's journals are on the file system that they usually have.
        scratch, state = (
            Path(stack.enter_context(tempfile.TemporaryDirectory("", "ckpt-bench-", parent)))
            for parent in (options.disk, Path("/run"))
        )
        set_environment(options, scratch, state)
        if not serving.WEIGHTS.exists():
            stack.callback(shutil.rmtree, serving.WEIGHTS, ignore_errors=True)
        session = Session(options, results, scratch)
        for part, workload, wanted in [("warm-up", WARM_UP, WARM_UP.measurements), *work]:
            session.run(part, workload, wanted)
    print(f"\nOn one {card(results)}:\n", summary(results), against.table(results), sep="\n")
    sys.exit(session.has_failed)


if __name__ == "__main__":
    main()
