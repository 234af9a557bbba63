"""Saves and migrations over a link shaped to 1 Gbit/s, beside iperf3. Run it as root.

The two nodes are network namespaces on this host. The job is memory_job.py, the link has TLS, and
the server's directory is on disk. The job is checked wherever it ends up.
"""

import contextlib
import json
import mmap
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Job, memory_job, wait_until
from network import Node, Server, two_nodes
from report import Report, heading, make_parser, row

# As many as ckpt opens.
CONNECTIONS = min(max(len(os.sched_getaffinity(0)), 6), 16)


class Bench(Report):
    def __init__(self, tree: Path, here: Node, there: Node, directory: Path) -> None:
        super().__init__(tree)
        self._here, self._there, self._directory = here, there, directory
        self._key = ["--key-file", directory / "key"]
        self.ckpt("keygen", "keygen", directory / "key")
        command = [*there.prefix, self.program, "serve", "--allow-restore", *self._key]
        self.server = Server(command, directory / "store", directory / "server.log", there.address)

    @contextlib.contextmanager
    def wire(self, name: str) -> Iterator[None]:
        """Notes the link's bytes per second, with all headers, over the whole command."""
        before = self._there.bytes_received()
        with self.timed(name):
            yield
        moved = self._there.bytes_received() - before
        self.samples[f"{name} wire"].append(moved / self.samples[name][-1])

    def iperf(self) -> None:
        serve = [*self._there.prefix, "iperf3", "--server", "--one-off", "--forceflush"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
            assert server.stdout
            server.stdout.readline()
            send = ["iperf3", "--client", self._there.address, "--time", "8", "--json"]
            send += ["--parallel", str(CONNECTIONS)]
            with self.wire("iperf"):
                result = json.loads(subprocess.check_output([*self._here.prefix, *send]))
        self.samples["iperf rate"].append(result["end"]["sum_received"]["bits_per_second"] / 8)

    def fill_new_memory(self, mebibytes: int) -> None:
        """No restore can be quicker than the kernel is to hand out the job's pages."""
        cores = len(os.sched_getaffinity(0))
        flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        with ThreadPoolExecutor(cores) as pool, self.timed("new memory"):
            parts = list(
                pool.map(
                    lambda size: mmap.mmap(-1, size, flags), [(mebibytes << 20) // cores] * cores
                )
            )
        for part in parts:
            part.close()

    def start(self, mebibytes: int) -> Job:
        log = self._directory / "job.log"
        log.unlink(missing_ok=True)
        return Job([*self._here.prefix, *memory_job(mebibytes)], log).wait_ready()

    def save(self, job: Job) -> None:
        url, prefix = self.server.url("snapshot"), self._here.prefix
        with self.wire("save"):
            flags = ["--pid", job.pid, "--to", url, "--stop", *self._key]
            saved = self.ckpt("saving", "save", *flags, prefix=prefix)
        job.reap()
        self.ckpt("restore", "restore", "--from", url, *self._key, prefix=prefix)
        job.check()
        for name in ("save", "restore"):
            self.samples[f"{name} rate"].append(saved["raw_bytes"] / self.samples[name][-1])
        shutil.rmtree(self.server.directory / "snapshot")

    def migrate(self, job: Job, precopy: bool) -> None:
        before = self._there.bytes_received()

        def change_during_the_first_copy() -> None:
            wait_until(
                lambda: self._there.bytes_received() > before + 300e6,
                "the first copy",
                interval=0.5,
            )
            job.change()

        changer = threading.Thread(target=change_during_the_first_copy)
        flags = ["--pid", job.pid, "--to", self.server.url(), *self._key]
        if precopy:
            changer.start()
            flags.append("--precopy")
        moved = self.ckpt("migrate", "migrate", *flags, prefix=self._here.prefix)
        if precopy:
            changer.join()
            if not job.lines("changed"):
                raise RuntimeError("the job did not change in time")
        pause = moved["paused_seconds"] + moved.get("precopy_paused_seconds", 0)
        self.samples["precopy pauses" if precopy else "plain pause"].append(pause)
        job.reap()
        arrived = Job(moved["pid"], job.log)
        arrived.check()
        arrived.end()
        time.sleep(1)  # for its memory to be freed


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mebibytes", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=0, metavar="MS", help="of a round trip")
    parser.add_argument("--loss", type=float, default=0, metavar="PERCENT", help="each way")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.disk)))
        bench = Bench(
            options.tree,
            *stack.enter_context(two_nodes("1gbit", options.delay, options.loss)),
            directory,
        )
        stack.callback(bench.server.stop)
        for _ in range(options.runs):
            bench.iperf()
            bench.fill_new_memory(options.mebibytes)
            for precopy in (False, True):
                job = bench.start(options.mebibytes)
                try:
                    if not precopy:
                        bench.save(job)
                    bench.migrate(job, precopy)
                finally:
                    job.end()

    def rate(label: str, baseline: str, name: str) -> None:
        cells = [bench.cell(n, "MB/s", 1e6) for n in (baseline, name)]
        row(label, *cells, f"{bench.ratio(name, baseline):.2f}")

    heading("", "Baseline", "ckpt", "Ratio")
    rate("`save --stop`: on the wire, against iperf3", "iperf wire", "save wire")
    rate("`save --stop`: bf16 data, against iperf3", "iperf rate", "save rate")
    rate("`restore`: bf16 data, against iperf3", "iperf rate", "restore rate")
    names = "plain pause", "precopy pauses"
    label = "`--precopy`: all pauses together, against plain `migrate`"
    row(label, *map(bench.cell, names), f"{bench.ratio(*names[::-1]):.2f}")
    names = "new memory", "precopy pauses"
    label = "The same, against only getting that much new memory from the kernel"
    row(label, *map(bench.cell, names), f"{bench.ratio(*names[::-1]):.2f}")


if __name__ == "__main__":
    main()
