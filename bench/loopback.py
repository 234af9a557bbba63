"""Migrations of the reference job over loopback, with TLS and the server's directory on disk.

It needs root and a real GPU. The baseline is a stock save and restore through that disk.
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

# The options of `ckpt run`, and of `ckpt migrate`.
WAYS = {
    "`migrate`": ([], []),
    "`migrate`, tracked": (["--track"], []),
    "`migrate --precopy`, tracked": (["--track"], ["--precopy"]),
}


def time_stock(bench: Report, job: Job, snapshot: Path) -> None:
    stock = Stock.installed_with(bench.tree)
    with bench.timed("stock"):
        stock.save(job.pid, snapshot)
        job.reap()
        stock.restore(job.pid, snapshot)
    shutil.rmtree(snapshot)


def migrate(bench: Report, name: str, job: Job, flags: list[object]) -> None:
    # Both copies are on one host for a moment, so the new one needs addresses of its own.
    moved = bench.ckpt(name, "migrate", "--pid", job.pid, "--clone", *flags)
    pauses = moved["paused_seconds"] + moved.get("precopy_paused_seconds", 0)
    bench.samples[f"{name} pauses"].append(pauses)
    job.reap()
    arrived = Job(moved["pid"], job.log)
    try:
        arrived.check()
    finally:
        arrived.end()


def main() -> None:
    options = make_parser(__doc__).parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"], check=True)
    bench = Report(options.tree)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.disk)))
        # A migration uses its job up, and they are slow to start.
        jobs = []
        for number, name in enumerate([*WAYS] * options.runs):
            command = [bench.program, "run", *WAYS[name][0], "--", *torch_job("llama")]
            jobs.append((name, Job(command, directory / f"{number}.log")))
            stack.callback(jobs[-1][1].end)
        key = ["--key-file", directory / "key"]
        bench.ckpt("keygen", "keygen", key[1])
        serve = [bench.program, "serve", "--allow-restore", *key]
        server = Server(serve, directory / "store", directory / "server.log")
        stack.callback(server.stop)
        for _, job in jobs:
            job.wait_ready()
        time_stock(bench, jobs[0][1], directory / "stock")
        # The self-test and the compiling of the kernels happen once on a host.
        for verb in ("suspend", "resume"):
            bench.ckpt("warm-up", verb, "--pid", jobs[1][1].pid)
        for name, job in jobs:
            migrate(bench, name, job, ["--to", server.url(), *key, *WAYS[name][1]])
    heading("", "Whole command", "All pauses together")
    row("Stock", bench.cell("stock"), bench.cell("stock"))
    for name in WAYS:
        row(name, bench.cell(name), bench.cell(f"{name} pauses"))


if __name__ == "__main__":
    main()
