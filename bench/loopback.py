"""A copy and a migration of the reference job over loopback, with TLS and tmpfs at both ends.

It needs root and a real GPU. The baseline is a stock save and restore through tmpfs.
"""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import Job, torch_job
from network import Server
from report import Report, heading, make_parser, row
from stock import Stock


def measure(bench: Report, job: Job, directory: Path) -> None:
    key = ["--key-file", directory / "key"]
    bench.ckpt("keygen", "keygen", key[1])
    snapshot = directory / "snapshot"
    with contextlib.ExitStack() as stack:
        command = [bench.program, "serve", "--allow-restore", *key]
        server = Server(command, directory / "store", directory / "server.log")
        stack.callback(server.stop)

        stock = Stock.installed_with(bench.tree)
        with bench.timed("stock"):
            stock.save(job.pid, snapshot)
            job.reap()
            stock.restore(job.pid, snapshot)
        shutil.rmtree(snapshot)

        bench.ckpt("save", "save", "--pid", job.pid, "--to", snapshot)
        copied = bench.ckpt("copy", "copy", snapshot, server.url("copy"), *key)
        bench.samples["copy rate"].append(copied["sent_bytes"] / bench.samples["copy"][-1])
        bench.ckpt("verify", "verify", server.directory / "copy")
        for path in (snapshot, server.directory / "copy"):
            shutil.rmtree(path)

        # Both copies are on one host for a moment, so the new one needs addresses of its own.
        flags = ["--pid", job.pid, "--to", server.url(), "--clone", *key]
        moved = bench.ckpt("migrate", "migrate", *flags)
        bench.samples["pause"].append(moved["paused_seconds"])
        arrived = Job(moved["pid"], job.log)
        job.reap()
        stack.callback(arrived.end)
        arrived.check()


def main() -> None:
    options = make_parser(__doc__).parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"], check=True)
    bench = Report(options.tree)
    with contextlib.ExitStack() as stack:
        # A run uses its job up, and they are slow to start.
        jobs = []
        for _ in range(options.runs):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.tmpfs)))
            jobs.append(Job(torch_job("llama"), directory / "job.log"))
            stack.callback(jobs[-1].end)
        for job in jobs:
            job.wait_ready()
        for job in jobs:
            measure(bench, job, job.log.parent)
    heading("", "Baseline", "ckpt", "Result")
    row("`copy`", "", bench.cell("copy rate", "GB/s", 1e9), "")
    gain = f"{bench.ratio('stock', 'migrate'):.1f}x"
    row("`migrate`", bench.cell("stock"), bench.cell("migrate"), gain)
    row("`migrate`: pause", "", bench.cell("pause"), "")


if __name__ == "__main__":
    main()
