"""For how long a save to disk stalls a tracked trainer, beside PyTorch's `async_save`. Run as root.

A stall is what the job's own clock sees: its longest step, less its usual one. "Lost" adds up what
all its steps took beyond the usual, until the snapshot was written.
"""

import json
import os
import shutil
import signal
from dataclasses import dataclass, replace

from benchmark import Benchmark, heading, make_parser, print_gpu, row
from harness import GIB, SOURCE, Job, script, wait_until


@dataclass(frozen=True)
class Part:
    label: str
    layers: int
    sequences: int
    reserved_gib: int
    width: int = 4096
    vocabulary: int = 32000
    cooperates: bool = True
    has_neighbour: bool = True


MEDIUM = Part("15 GiB of state, `ckpt.torch`", 5, 16, 37, vocabulary=40000)
PARTS = {
    "plain": replace(MEDIUM, label="15 GiB of state, unchanged", cooperates=False),
    "torch": MEDIUM,
    "full": Part("39 GiB of state, `ckpt.torch`", 16, 4, 64),
    "small": Part("1 GiB of state, unchanged", 2, 2, 0, 1024, 32000, False, False),
    "large": Part("70 GiB reserved, `ckpt.torch`", 19, 2, 70),
}
LEFT_FREE = 3 * GIB


def start(bench: Benchmark, part: Part) -> Job:
    flags = {
        "layers": part.layers,
        "width": part.width,
        "vocabulary": part.vocabulary,
        "sequences": part.sequences,
        "reserve": part.reserved_gib * GIB,
        "directory": bench.disk / "async",
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    command = script("stall_job", *words, *["--cooperate"] * part.cooperates)
    job = bench.start(command, run=["--track"]).wait_ready()
    if part.has_neighbour:
        bench.start(script("neighbour_job", LEFT_FREE)).wait_ready()
    return job


def ask(job: Job, question: signal.Signals = signal.SIGUSR1) -> dict[str, float]:
    before = len(job.lines("report"))
    os.kill(job.pid, question)
    wait_until(lambda: len(job.lines("report")) > before or not job.alive(), "a report", 400)
    if not job.alive():
        raise RuntimeError(f"the job has ended:\n{job.log.read_text()[-3000:]}")
    figures: dict[str, float] = json.loads(job.lines("report")[-1][2])
    return figures


def note(bench: Benchmark, name: str, figures: dict[str, float]) -> None:
    for key, value in figures.items():
        bench.samples[f"{name} {key}"].append(value)
    bench.write_json()


def measure(bench: Benchmark, name: str, part: Part) -> None:
    job = start(bench, part)
    snapshot = bench.disk / "snapshot"
    for _ in bench.runs:
        before = ask(job)
        saved = bench.save(name, job, snapshot)
        after = ask(job)
        shutil.rmtree(snapshot)
        held = {key: before[key] for key in ("reserved", "free")}
        note(bench, name, after | held | {"size": saved["stored_bytes"]})
    sizes = (bench.median(f"{name} {key}") / GIB for key in ("live", "reserved", "free"))
    row(
        part.label,
        "{:.1f} live, {:.1f} reserved, {:.1f} free".format(*sizes),
        f"{bench.median(f'{name} step'):.2f} s",
        *(bench.cell(f"{name} {key}") for key in ("stall", "lost", "pause")),
        bench.cell(name),
        f"{bench.median(f'{name} size') / GIB:.1f} GiB, "
        f"{bench.ratio(f'{name} size', f'{name} live'):.2f} of live",
    )
    # Last, since its pinned buffer would be in ckpt's snapshots.
    if not bench.options.no_async_save:
        other = f"{name} async"
        for _ in bench.runs:
            note(bench, other, ask(job, signal.SIGUSR2))
        cells = (bench.cell(f"{other} {key}") for key in ("stall", "lost"))
        share = f"ckpt's stall is {bench.ratio(f'{name} stall', f'{other} stall'):.2f} of this"
        row("The same with `async_save`", "", "", *cells, "", "", share)
    bench.end_jobs()
    shutil.rmtree(bench.disk / "async", ignore_errors=True)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--no-async-save", action="store_true")
    parser.add_argument("--toy", action="store_true", help="tiny models, for a host without a GPU")
    options = parser.parse_args()
    paths = [str(SOURCE / "tools/python"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if options.traces:
        options.traces.mkdir(parents=True, exist_ok=True)
    if not options.toy:
        print_gpu()
    heading("", "GPU memory, GiB", "Step", "Stall", "Lost", "Pause", "Command", "Snapshot")
    with Benchmark(options) as bench:
        for name in options.parts:
            part = PARTS[name]
            if options.toy:
                part = Part(part.label, 1, 1, 0, 128, 256, part.cooperates, has_neighbour=False)
            measure(bench, name, part)


if __name__ == "__main__":
    main()
