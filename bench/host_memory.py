"""For how long a plain `save` stalls a job with much host memory. Run it as root.

The stall is what the job's own clock sees: its longest step, less its usual one. The second save
has the first as its parent, and is restored, outside the timing.
"""

import shutil
from pathlib import Path

from benchmark import Benchmark, heading, make_parser, row
from harness import Job, script


def save(bench: Benchmark, name: str, job: Job, to: Path, *flags: object) -> None:
    job.change()
    bench.save(name, job, to, *flags)
    job.change()
    bench.samples[f"{name} stall"].append(float(job.lines("changed")[-1][2]))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mebibytes", type=int, default=16384)
    parser.add_argument(
        "--kind",
        choices=["constant", "private", "huge"],
        default="constant",
        help="small pages that never change, or small or huge pages that the job keeps writing",
    )
    parser.add_argument("--shared", type=int, default=0, metavar="MIB", help="shared memory too")
    parser.add_argument("--gpu", action="store_true", help="the job also has a CUDA context")
    parser.add_argument("--track", action="store_true", help="start it with `ckpt run --track`")
    options = parser.parse_args()
    command = script("rewriting_job", f"{options.kind}:{options.mebibytes}")
    command += [f"shared:{options.shared}"] * (options.shared > 0) + ["--gpu"] * options.gpu
    command += ["--rest", "0.001"]
    with Benchmark(options) as bench:
        job = bench.start(command, ["--track"] if options.track else None).wait_ready()
        first, second = bench.disk / "first", bench.disk / "second"
        for _ in bench.runs:
            shutil.rmtree(second, ignore_errors=True)
            save(bench, "first", job, first)
            save(bench, "next", job, second, "--parent", first)
            shutil.rmtree(first)
        job.check()
        job.end()
        bench.restore("restore", job, second)
    heading("", "The job's longest stall", "Pause that ckpt reports", "The whole save")
    for name, label in (("first", "first save"), ("next", "next save, with `--parent`")):
        row(label, *(bench.cell(one) for one in (f"{name} stall", f"{name} pause", name)))


if __name__ == "__main__":
    main()
