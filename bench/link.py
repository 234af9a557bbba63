"""Saves and migrations over a link shaped to 1 Gbit/s, beside iperf3. Run it as root.

The two nodes are network namespaces on this host. The job is memory_job.py, the link has TLS, and
the server's directory is on disk. The job is checked wherever it ends up.
"""

import argparse
import contextlib
import json
import mmap
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmark import Benchmark, heading, make_parser
from harness import Job, memory_job, wait_until
from network import two_nodes

# As many as ckpt opens.
CONNECTIONS = min(max(len(os.sched_getaffinity(0)), 6), 16)


class Link(Benchmark):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        nodes = two_nodes("1gbit", options.delay, options.loss)
        self._here, self._there = self.enter_context(nodes)
        key = self.make_key()
        self._key = ["--key-file", key]
        self._server = self.serve(key, self._there.address, self._there.prefix)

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

    def start_here(self) -> Job:
        return self.start([*self._here.prefix, *memory_job(self.options.mebibytes)]).wait_ready()

    def save_and_restore(self, job: Job) -> None:
        url, prefix = self._server.url("snapshot"), self._here.prefix
        with self.wire("save"):
            saved = self.stop("saving", job, url, *self._key, prefix=prefix)
        self.restore("restore", job, url, *self._key, prefix=prefix)
        for name in ("save", "restore"):
            self.samples[f"{name} rate"].append(saved["raw_bytes"] / self.samples[name][-1])
        shutil.rmtree(self._server.directory / "snapshot")

    def move(self, job: Job, precopy: bool) -> None:
        before = self._there.bytes_received()

        def change_during_the_first_copy() -> None:
            wait_until(
                lambda: self._there.bytes_received() > before + 300e6,
                "the first copy",
                interval=0.5,
            )
            job.change()

        changer = threading.Thread(target=change_during_the_first_copy)
        flags = ["--to", self._server.url(), *self._key]
        if precopy:
            changer.start()
            flags.append("--precopy")
        self.migrate("precopy" if precopy else "plain", job, *flags, prefix=self._here.prefix)
        if precopy:
            changer.join()
            if not job.lines("changed"):
                raise RuntimeError("the job did not change in time")
        time.sleep(1)  # for its memory to be freed


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mebibytes", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=0, metavar="MS", help="of a round trip")
    parser.add_argument("--loss", type=float, default=0, metavar="PERCENT", help="each way")
    options = parser.parse_args()
    with Link(options) as bench:
        for _ in bench.runs:
            bench.iperf()
            bench.fill_new_memory(options.mebibytes)
            job = bench.start_here()
            bench.save_and_restore(job)
            bench.move(job, precopy=False)
            bench.move(bench.start_here(), precopy=True)

    heading("", "Baseline", "ckpt", "Ratio")
    for label, base, name in (
        ("`save --stop`: on the wire, against iperf3", "iperf wire", "save wire"),
        ("`save --stop`: bf16 data, against iperf3", "iperf rate", "save rate"),
        ("`restore`: bf16 data, against iperf3", "iperf rate", "restore rate"),
    ):
        bench.ratio_row(label, base, name, "MB/s", 1e6)
    for label, base in (
        ("`--precopy`: all pauses together, against plain `migrate`", "plain pause"),
        ("The same, against only getting that much new memory from the kernel", "new memory"),
    ):
        bench.ratio_row(label, base, "precopy pause")


if __name__ == "__main__":
    main()
