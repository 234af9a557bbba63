"""Times the device engine beside the stream engine and stock, on a real GPU. Run it as root.

Whole commands are timed, with their defaults. The baselines get the same job without the tracker,
and a job has the GPU to itself. Its output is checked after every cycle, by running inference.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from benchmark import Benchmark, drop_page_cache, heading, make_parser, print_gpu, row
from harness import GIB, Job, script, torch_job, wait_until, watching_memory

ENGINES = ("stream", "device")
COST_PAIRS_MAX = 8
COST_ROUNDS = 9


class Engines(Benchmark):
    """Each sample is named "ENGINE WHAT"."""

    def start_for(self, engine: str, name: str, command: list[str]) -> Job:
        with self.timed(f"{engine} {name} start"):
            return self.start(command, run=["--track"] * (engine == "device")).wait_ready()

    @contextlib.contextmanager
    def started(self, engine: str, name: str, command: list[str]) -> Iterator[Job]:
        yield self.start_for(engine, name, command)
        self.end_jobs()
        for snapshot in (*self.tmpfs.iterdir(), self.disk / "snapshot"):
            shutil.rmtree(snapshot, ignore_errors=True)

    def gpu_bytes(self, job: Job) -> int:
        processes = self.ckpt("status", "status", "--pid", job.pid)["processes"]
        return sum(int(process["gpu_bytes"]) for process in processes)

    def swap_by_engine(self, name: str, job: Job, *flags: str) -> int:
        """Returns the job's anonymous memory while it was suspended."""
        held: list[int] = []
        result = self.swap(name, job, *flags, meanwhile=lambda: held.append(job.anonymous_bytes()))
        if not name.startswith(result["engine"]):
            raise RuntimeError(f"{name} used the {result['engine']} engine")
        return held[0]

    def watched_save(self, name: str, job: Job, to: Path, *flags: object) -> None:
        with watching_memory() as memory:
            self.save(name, job, to, "--force", *flags)
        self.samples[f"{name} memory"].append(max(memory) - memory[0])
        job.check()

    def large(self, engine: str) -> None:
        with self.started(engine, "large", torch_job("llama", "80")) as job:
            idle = job.anonymous_bytes()
            for _ in self.runs:
                held = self.swap_by_engine(f"{engine} first", job, "--keep-buffer")
                self.samples[f"{engine} held"].append((held - idle) / self.gpu_bytes(job))
                self.swap_by_engine(f"{engine} kept", job, "--keep-buffer")
                self.swap("warm-up", job)
                wait_until(lambda: job.anonymous_bytes() < idle + GIB, "RAM to be freed")
            if engine == "stream":
                self.stock_swap("stock kept", job)
            parent, child = self.tmpfs / "parent", self.tmpfs / "child"
            self.watched_save(f"{engine} full", job, parent)
            for _ in self.runs:
                self.watched_save(f"{engine} incremental", job, child, "--parent", parent)
            for _ in self.runs:
                job.end()
                self.restore(f"{engine} restore", job, child)

    def adamw(self, engine: str) -> None:
        with self.started(engine, "adamw", torch_job("adamw")) as job:
            self.samples[f"{engine} adamw size"].append(self.gpu_bytes(job))
            for _ in self.runs:
                self.watched_save(f"{engine} adamw", job, self.disk / "snapshot")

    def jax(self, engine: str) -> None:
        reserve = ["env", f"XLA_PYTHON_CLIENT_MEM_FRACTION={60 * GIB / total_gpu_bytes():.3f}"]
        with self.started(engine, "jax", [*reserve, *script("array_job", "jax")]) as job:
            for _ in self.runs:
                self.swap_by_engine(f"{engine} jax", job)

    def cost(self) -> None:
        """Processes, cores and moments each differ by more than the tracker costs. So as many jobs
        as fit take short turns on one core, and each is compared with the others in its round."""
        engines = list(ENGINES) * min(COST_PAIRS_MAX, total_gpu_bytes() // (16 * GIB))
        random.shuffle(engines)
        cores = os.sched_getaffinity(0)
        with ThreadPoolExecutor(len(engines)) as pool:
            jobs = list(pool.map(lambda e: self.start_for(e, "cost", torch_job("tokens")), engines))
            for _ in range(COST_ROUNDS):
                for job in random.sample(jobs, len(jobs)):
                    os.sched_setaffinity(job.pid, {max(cores)})
                    job.check()
                    os.sched_setaffinity(job.pid, cores - {max(cores)})
            rates = [[float(line[2]) for line in job.lines("rate")[1:]] for job in jobs]
            usual = [median(one_round) for one_round in zip(*rates, strict=True)]
            for engine, job, own in zip(engines, jobs, rates, strict=True):
                share = median(rate / all_ for rate, all_ in zip(own, usual, strict=True))
                self.samples[f"{engine} rate"].append(share * median(usual))
                self.samples[f"{engine} rate share"].append(share)
                self.samples[f"{engine} memory"].append(self.gpu_bytes(job))
        self.end_jobs()

    def bypass(self) -> None:
        command = self.under_run(["--track"], script("bypass_job"))
        pairs = json.loads(subprocess.check_output(command))
        self.samples["bypass change"] += [pair["bypassed"] / pair["tracked"] - 1 for pair in pairs]

    def vllm(self, engine: str) -> None:
        with self.started(engine, "vllm", script("vllm_job")) as job:
            self.swap("warm-up", job, "--keep-buffer")
            for _ in self.runs:
                self.swap_by_engine(f"{engine} vllm kept", job, "--keep-buffer")
            self.watched_save(f"{engine} vllm", job, self.tmpfs / "snapshot")
            for _ in self.runs:
                job.end()
                self.restore(f"{engine} vllm restore", job, self.tmpfs / "snapshot")
            self.watched_save(f"{engine} vllm disk", job, self.disk / "snapshot")
            for _ in self.runs:
                job.end()
                drop_page_cache()
                with self.timed(f"{engine} vllm answer"):
                    self.restore("restore", job, self.disk / "snapshot")

    def fill(self, engine: str) -> None:
        """The check asks for 24 tokens, so the first of them comes between the two times."""
        with self.started(engine, "fill", script("vllm_job", "distinct")) as job:
            for place in self.places.values():
                self.save("warm-up", job, place / "snapshot")
            # With less than 256 MiB ckpt fills nothing early. It also reads less far ahead.
            ways: dict[str, list[str]] = {"": [], " late": ["--host-mem", "255M"]}
            for _, (where, place), way in product(self.runs, self.places.items(), ways):
                job.end()
                if where == "disk":
                    drop_page_cache()
                with self.timed(f"{engine} fill {where}{way} answer"):
                    self.restore(f"{engine} fill {where}{way}", job, place / "snapshot", *ways[way])

    def ranks(self, engine: str) -> None:
        """No other engine can take two ranks."""
        for count in (1, 2) if engine == "device" else (1,):
            with self.started(engine, "ranks", script("ranks_job", count, 24)) as job:
                self.swap("warm-up", job, "--keep-buffer")
                for _ in self.runs:
                    self.swap_by_engine(f"{engine} ranks-{count}", job, "--keep-buffer")

    def warm_up(self) -> None:
        """The driver's self-test and the compiling of the kernels happen once on a host."""
        with self.started("device", "warm-up", [str(self.tree / "bin/sample_job")]) as job:
            self.swap("warm-up", job)


def total_gpu_bytes() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) << 20


ROWS = [
    ("Large job: `suspend` + `resume`, buffer kept", "kept", "s", 1),
    ("The same, first use", "first", "s", 1),
    ("RAM held, as a share of its GPU memory", "held", "", 1),
    ("Large job: pause of `save` to tmpfs", "full pause", "s", 1),
    ("Large job: pause of `save --parent` to tmpfs", "incremental pause", "s", 1),
    ("The whole of that command", "incremental", "s", 1),
    ("Large job: `restore` from tmpfs", "restore", "s", 1),
    ("AdamW job: GPU memory", "adamw size", "GiB", GIB),
    ("AdamW job: pause of `save` to disk", "adamw pause", "s", 1),
    ("The whole of that command", "adamw", "s", 1),
    ("Extra host memory for it", "adamw memory", "GiB", GIB),
    ("JAX with 60 GiB reserved: `suspend` + `resume`", "jax", "s", 1),
    ("24 GiB in one process: `suspend` + `resume`, buffer kept", "ranks-1", "s", 1),
    ("The same in two NCCL ranks", "ranks-2", "s", 1),
    ("vLLM: start, up to its first answer", "vllm start", "s", 1),
    ("vLLM: `restore` from tmpfs", "vllm restore", "s", 1),
    ("vLLM: `restore` from disk, up to its first answer", "vllm answer", "s", 1),
    ("vLLM: `suspend` + `resume`, buffer kept", "vllm kept", "s", 1),
    ("vLLM: pause of `save` to tmpfs", "vllm pause", "s", 1),
    ("vLLM, weights that do not repeat: `restore` from tmpfs", "fill tmpfs", "s", 1),
    ("The same, up to the end of its first answer", "fill tmpfs answer", "s", 1),
    ("The same `restore` without the early fill", "fill tmpfs late", "s", 1),
    ("vLLM, weights that do not repeat: `restore` from disk", "fill disk", "s", 1),
    ("The same without the early fill", "fill disk late", "s", 1),
    ("Reference model: tokens per second", "rate", "", 1),
    ("Reference model: start", "cost start", "s", 1),
    ("Reference model: GPU memory", "memory", "MiB", 1 << 20),
]


def print_table(bench: Benchmark) -> None:
    heading("", "Stock", "Stream engine", "Device engine")
    for label, what, unit, scale in ROWS:
        names = [f"{engine} {what}" for engine in ("stock", *ENGINES)]
        if any(name in bench.samples for name in names):
            row(label, *(bench.cell(n, unit, scale) if n in bench.samples else "" for n in names))
    for what in ("rate share", "cost start"):
        if f"device {what}" in bench.samples:
            print(
                f"{what}, tracked against untracked:",
                bench.change(*(f"{e} {what}" for e in ENGINES)),
            )
    if changes := sorted(bench.samples.get("bypass change", [])):
        # The ranks that hold the true median 19 times in 20, whatever the distribution.
        middle, reach = len(changes) // 2, round(len(changes) ** 0.5)
        low, high = changes[middle - reach], changes[middle + reach]
        print(f"rate within one process: {median(changes):+.2%} ({low:+.2%} to {high:+.2%})")


def main() -> None:
    parts = ["large", "adamw", "jax", "cost", "bypass", "ranks", "vllm", "fill"]
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    options = parser.parse_args()
    print_gpu()
    with Engines(options) as bench:
        try:
            bench.warm_up()
            for part in options.parts:
                has_both = part in ("cost", "bypass")
                for arguments in [()] * options.runs if has_both else zip(options.engines):
                    getattr(bench, part)(*arguments)
                    bench.write_json()
        finally:
            print_table(bench)


if __name__ == "__main__":
    main()
