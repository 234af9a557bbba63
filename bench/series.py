"""Times the rounds of a series, for a job whose host memory does not change. Run it as root.

The job needs no GPU. A one-off `save --parent`, which checks its parent itself, is timed beside it.
"""

import json
import shutil
import signal
import subprocess
from pathlib import Path

from benchmark import Benchmark, heading, make_parser, row
from harness import Job, script

ROWS = {
    "first": "First round",
    "later": "Later rounds",
    "parent": "One-off `save --parent`",
}


def run_series(bench: Benchmark, job: Job, to: Path) -> Path:
    """Notes the whole time and the pause of each round, and returns the last snapshot."""
    options = bench.options
    command = [bench.program, "save", "--pid", job.pid, "--to", to, "--every", options.every]
    command += ["--json", "--quiet"]
    if options.traces:
        command += ["--trace", options.traces / "round.json"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as series:
        assert series.stdout
        try:
            for name in ["first"] + ["later"] * options.runs:
                result = json.loads(series.stdout.readline())
                if not result["ok"]:
                    raise SystemExit(f"a round failed: {result['error']}")
                bench.samples[name].append(result["seconds"])
                bench.samples[f"{name} pause"].append(result["paused_seconds"])
        finally:
            series.send_signal(signal.SIGINT)
    return Path(result["location"])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", type=int, default=16384, metavar="MIB", help="of host memory")
    parser.add_argument("--every", default="10s", help="the interval between the rounds")
    options = parser.parse_args()
    with Benchmark(options) as bench:
        command = script("rewriting_job", f"constant:{options.size}", "--rest", 0.001)
        job = bench.start(command).wait_ready()
        newest = run_series(bench, job, bench.disk / "series")
        for _ in bench.runs:
            bench.save("parent", job, bench.disk / "one-off", "--parent", newest)
            shutil.rmtree(bench.disk / "one-off")
        bench.ckpt("verify", "verify", newest)
        job.check()
    heading(f"{options.size} MiB, unchanged", "Whole time", "Pause")
    for name, label in ROWS.items():
        row(label, bench.cell(name), bench.cell(f"{name} pause"))


if __name__ == "__main__":
    main()
