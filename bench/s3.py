"""`copy` and `restore` with a real S3 server on loopback, beside rclone and s5cmd. Run it as root.

Both tools must be on the PATH. The server keeps its objects on tmpfs, and this host's copies are on
disk, with a cold page cache. A download is synced, as ckpt's is, unless it is only to be restored.
The proxy that makes the distance takes cores from ckpt, so it also runs without its limits.
"""

import contextlib
import fcntl
import itertools
import math
import os
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import disk
from harness import Job, memory_job
from minio import Minio, without_aws
from report import Report, heading, make_parser, row

TOOLS = ("rclone", "s5cmd")
STEPS = ("upload", "download", "restore")
# Seconds for each request, and bytes a second for each connection.
LINKS = {"far": (0.03, 80e6), "near": (0, math.inf)}
STEP = 1 << 20


class Link(socketserver.ThreadingTCPServer):
    """Passes connections on to a port, with one of LINKS."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port: int, delay: float, rate: float) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._port, self._delay, self._rate = port, delay, rate
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client: object, _address: object) -> None:
        assert isinstance(client, socket.socket)
        was_asked = threading.Event()
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            asking = threading.Thread(target=self._pass, args=[client, server, was_asked, False])
            asking.start()
            self._pass(server, client, was_asked, True)
            asking.join()

    def _pass(
        self, source: socket.socket, sink: socket.socket, was_asked: threading.Event, answers: bool
    ) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        read_end, write_end = os.pipe()
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, STEP)
        due = 0.0
        with contextlib.suppress(OSError):
            # By splice, so that the link takes little of the cores.
            while size := os.splice(source.fileno(), write_end, STEP):
                if not answers:
                    was_asked.set()
                elif was_asked.is_set():
                    was_asked.clear()
                    time.sleep(self._delay)
                due = max(due + size / self._rate, time.monotonic())
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                while size:
                    size -= os.splice(read_end, sink.fileno(), size)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
        os.close(read_end)
        os.close(write_end)


class Bench(Report):
    def __init__(self, tree: Path, job: Job, directory: Path, minio: Minio) -> None:
        super().__init__(tree)
        self._job, self._minio = job, minio
        self._snapshot, self._copy = directory / "snapshot", directory / "copy"
        saved = self.ckpt("save", "save", "--pid", job.pid, "--to", self._snapshot, "--stop")
        self.stored_bytes = int(saved["stored_bytes"])
        job.reap()
        endpoint = minio.env["AWS_ENDPOINT_URL"]
        self._prefixes: dict[str, list[str]] = {}
        for name, limits in LINKS.items():
            port = Link(minio.port, *limits).server_address[1]
            self._prefixes[name] = ["env", f"AWS_ENDPOINT_URL=http://127.0.0.1:{port}"]
        region = minio.env["AWS_REGION"]
        self._remote = f":s3,provider=Minio,env_auth,region={region},endpoint='{endpoint}':bench"
        self._s5cmd = ["s5cmd", "--log=error", "--endpoint-url", endpoint, "cp"]

    def transfer(self, tool: str, upward: bool) -> None:
        local = self._snapshot if upward else self._copy
        if tool == "rclone":
            command = ["rclone", "copy", "--quiet", "--transfers=16"]
            ends = [str(local), f"{self._remote}/{tool if upward else 'ckpt'}"]
        elif tool == "s5cmd":
            command = self._s5cmd
            ends = [f"{local}/", "s3://bench/s5cmd/" if upward else "s3://bench/ckpt/*"]
        else:
            command = [*self._prefixes.get(tool, []), str(self.program), "copy", "--quiet"]
            ends = [str(local), f"s3://bench/{tool}"]
        subprocess.run([*command, *(ends if upward else ends[::-1])], check=True)

    def restore(self, source: object, tool: str) -> None:
        self.ckpt("", "restore", "--from", source, prefix=self._prefixes.get(tool, []))

    def round(self, tools: list[str]) -> None:
        """The tools take turns at each step, since the kernel hands out memory that was freed a
        moment ago faster than other memory."""
        for tool in tools:
            disk.drop_page_cache()
            with self.timed(f"{tool} upload"):
                self.transfer(tool, upward=True)
        for tool in tools:
            with self.timed(f"{tool} download"):
                self.transfer(tool, upward=False)
                os.sync()
            shutil.rmtree(self._copy)
        for tool in tools:
            with self.timed(f"{tool} restore"):
                if tool in TOOLS:
                    self.transfer(tool, upward=False)
                self.restore(self._copy if tool in TOOLS else f"s3://bench/{tool}", tool)
            self._job.check()
            self._job.end()
            shutil.rmtree(self._copy, ignore_errors=True)
        for tool in tools:
            self.ckpt("", "delete", f"s3://bench/{tool}")
        # The server would keep them for minutes, and so fill the RAM.
        for deleted in self._minio.directory.glob(".minio.sys/tmp/.trash/*"):
            shutil.rmtree(deleted, ignore_errors=True)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mebibytes", type=int, default=2000)
    parser.set_defaults(runs=6)
    options = parser.parse_args()
    os.umask(0o077)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.disk)))
        minio = Minio(
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.tmpfs)), "s3")
        )
        stack.callback(minio.stop)
        minio.make_bucket("bench")
        environment = without_aws(dict(os.environ)) | minio.env
        os.environ.clear()
        os.environ.update(environment)
        job = Job(memory_job(options.mebibytes), directory / "job.log")
        stack.callback(job.end)
        bench = Bench(options.tree, job.wait_ready(), directory, minio)
        orders = itertools.cycle(itertools.permutations(["ckpt", *LINKS]))
        for _ in range(options.runs):
            bench.round([TOOLS[0], *next(orders), TOOLS[1]])
    print(f"{bench.stored_bytes / 1e9:.2f} GB stored\n")
    heading("", *TOOLS, "ckpt", "Against the faster")
    for step in STEPS:
        gain = min(bench.ratio(f"{tool} {step}", f"ckpt {step}") for tool in TOOLS)
        row(step, *(bench.cell(f"{tool} {step}") for tool in (*TOOLS, "ckpt")), f"{gain:.2f}x")
    print()
    heading("", "Proxy without limits", "Far away", "Share of that rate", "Of the direct rate")
    for step in STEPS:
        shares = [bench.ratio(f"{way} {step}", f"far {step}") for way in ("near", "ckpt")]
        cells = [bench.cell(f"{way} {step}") for way in ("near", "far")]
        row(step, *cells, *(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
