"""Times `save --stop` with its trial restore beside `--no-trial`. Run it as root.

The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
"""

import shutil
import tempfile
from pathlib import Path

from harness import Job, memory_job, torch_job
from report import Report, heading, make_parser, row

FLAGS = {"with": [], "without": ["--no-trial"]}


def measure(report: Report, job: Job, place: str, directory: Path, runs: int) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        snapshot = Path(scratch, "snapshot")
        # Each goes first as often as the other, since a disk remembers what it has just done.
        turns = [how for run in range(runs) for how in sorted(FLAGS, reverse=run % 2 == 1)]
        for name in ["with"] + [f"{place} {how}" for how in turns]:
            flags = FLAGS[name.split()[-1]]
            report.ckpt(name, "save", "--pid", job.pid, "--to", snapshot, "--stop", *flags)
            job.reap()
            report.ckpt("restore", "restore", "--from", snapshot)
            job.check()
            shutil.rmtree(snapshot)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--host-only", type=int, metavar="MIB")
    options = parser.parse_args()
    report = Report(options.tree)
    places = {"disk": options.disk, "tmpfs": options.tmpfs}
    with tempfile.NamedTemporaryFile(dir=options.disk) as log:
        command = memory_job(options.host_only) if options.host_only else torch_job("llama")
        job = Job(command, Path(log.name))
        try:
            job.wait_ready()
            for place, directory in places.items():
                measure(report, job, place, directory, options.runs)
        finally:
            job.end()
    heading("`save --stop` to", "`--no-trial`", "Default", "Cost", "Between the means")
    for place in places:
        base, default = f"{place} without", f"{place} with"
        row(
            place,
            report.cell(base),
            report.cell(default),
            f"{report.ratio(default, base) - 1:+.1%}",
            report.change(base, default),
        )


if __name__ == "__main__":
    main()
