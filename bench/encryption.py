"""Times `save --stop` and `restore` on disk, with a key and without. Run it as root.

The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
"""

import shutil

from benchmark import STEPS, Benchmark, heading, make_parser, reference_job


def main() -> None:
    options = make_parser(__doc__, host_only=True).parse_args()
    # Each follows the other as often as itself, since a disk remembers what it has just done.
    pairs = [["plain", "encrypted"], ["encrypted", "plain"]]
    with Benchmark(options) as bench:
        job = bench.start(reference_job(options)).wait_ready()
        snapshot, key = bench.disk / "snapshot", ["--encrypt-key", bench.make_key()]
        for name in ["first", *(way for run in bench.runs for way in pairs[run % 2])]:
            bench.cold_cycle(name, job, snapshot, key=key * (name == "encrypted"))
            shutil.rmtree(snapshot)
    heading("", "Plain", "With `--encrypt-key`", "Cost", "Between the means")
    for step in STEPS:
        bench.cost_row(step, f"plain {step}", f"encrypted {step}")


if __name__ == "__main__":
    main()
