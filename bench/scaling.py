"""Time and host memory of `save --stop` and `restore`, for a job and one ten times its size."""

import json
import subprocess
import tempfile
from pathlib import Path

from harness import Job, adopt_orphans, memory_in_use, torch_job, watching_memory
from report import make_parser


def run(*command: object) -> tuple[float, list[int]]:
    """The command's seconds, and readings of the memory in use meanwhile."""
    with watching_memory() as readings:
        output = subprocess.check_output([*map(str, command), "--json", "--quiet"])
    return json.loads(output)["seconds"], readings


def measure(ckpt: Path, directory: Path, gibibytes: int) -> None:
    job = Job(torch_job("random", str(gibibytes)), directory / "job.log")
    snapshot = directory / "snapshot"
    try:
        job.wait_ready()
        flags = ["--to", snapshot, "--stop", "--engine", "stream"]
        save, saving = run(ckpt, "save", "--pid", job.pid, *flags)
        job.reap()
        restore, restoring = run(ckpt, "restore", "--from", snapshot)
        extra = max(saving) - saving[0] >> 20, max(restoring) - memory_in_use() >> 20
        job.check()
    finally:
        job.end()
    print(f"| {gibibytes} GiB | {save:.1f} s | {restore:.1f} s | {extra[0]} MiB | {extra[1]} MiB |")


def main() -> None:
    options = make_parser(__doc__).parse_args()
    adopt_orphans()
    print("| Random data | Save | Restore | Extra memory to save | To restore |")
    print("|---" * 5 + "|")
    for gibibytes in (4, 40):
        with tempfile.TemporaryDirectory(dir=options.disk) as directory:
            measure(options.tree / "bin/ckpt", Path(directory), gibibytes)


if __name__ == "__main__":
    main()
