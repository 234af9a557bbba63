"""Times `save --stop` and `restore` on disk, with a key and without. Run it as root.

The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
"""

import shutil
import tempfile
from pathlib import Path

from ceiling import STEPS, Bench
from harness import Job, memory_job, torch_job
from report import heading, make_parser, row


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--host-only", type=int, metavar="MIB")
    parser.add_argument("--traces", type=Path, help="keep the last run's traces in this directory")
    options = parser.parse_args()
    # Each follows the other as often as itself, since a disk remembers what it has just done.
    pairs = [["plain", "encrypted"], ["encrypted", "plain"]]
    with tempfile.TemporaryDirectory(dir=options.disk) as directory:
        snapshot, key = Path(directory, "snapshot"), Path(directory, "key")
        command = memory_job(options.host_only) if options.host_only else torch_job("llama")
        job = Job(command, Path(directory, "job.log"))
        bench = Bench(options.tree, job, Path(directory), options.traces)
        try:
            job.wait_ready()
            bench.ckpt("keygen", "keygen", key)
            for name in ["first", *(way for run in range(options.runs) for way in pairs[run % 2])]:
                bench.cycle(name, snapshot, key=["--encrypt-key", key] * (name == "encrypted"))
                shutil.rmtree(snapshot)
        finally:
            job.end()
    heading("", "Plain", "With `--encrypt-key`", "Cost", "Between the means")
    for step in STEPS:
        plain, encrypted = f"plain {step}", f"encrypted {step}"
        cost = f"{bench.ratio(encrypted, plain) - 1:+.1%}"
        row(step, bench.cell(plain), bench.cell(encrypted), cost, bench.change(plain, encrypted))


if __name__ == "__main__":
    main()
