"""Times `save --stop` with its trial restore beside `--no-trial`. Run it as root.

The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
"""

import shutil

from benchmark import Benchmark, heading, make_parser, reference_job

FLAGS = {"with": [], "without": ["--no-trial"]}


def main() -> None:
    options = make_parser(__doc__, host_only=True).parse_args()
    with Benchmark(options) as bench:
        job = bench.start(reference_job(options)).wait_ready()
        # Each goes first as often as the other, since a disk remembers what it has just done.
        turns = [how for run in bench.runs for how in sorted(FLAGS, reverse=run % 2 == 1)]
        for place, directory in bench.places.items():
            snapshot = directory / "snapshot"
            for name in ["with"] + [f"{place} {how}" for how in turns]:
                bench.stop(name, job, snapshot, *FLAGS[name.split()[-1]])
                bench.restore("restore", job, snapshot)
                shutil.rmtree(snapshot)
    heading("`save --stop` to", "`--no-trial`", "Default", "Cost", "Between the means")
    for place in bench.places:
        bench.cost_row(place, f"{place} without", f"{place} with")


if __name__ == "__main__":
    main()
