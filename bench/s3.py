"""`copy` and `restore` with a real S3 server on loopback, beside rclone and s5cmd. Run it as root.

Both tools must be on the PATH. The server keeps its objects on tmpfs, and this host's copies are on
disk, with a cold page cache. A download is synced, as ckpt's is, unless it is only to be restored.
"""

import contextlib
import fcntl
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
DELAY, RATE, STEP = 0.03, 80e6, 1 << 20


class DistantLink(socketserver.ThreadingTCPServer):
    """Passes connections on to a port, with DELAY for each request and RATE for each connection."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._port = port
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client: object, _address: object) -> None:
        assert isinstance(client, socket.socket)
        was_asked = threading.Event()
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            asking = threading.Thread(target=self._pass, args=[client, server, was_asked, False])
            asking.start()
            self._pass(server, client, was_asked, True)
            asking.join()

    @staticmethod
    def _pass(
        source: socket.socket, sink: socket.socket, was_asked: threading.Event, answers: bool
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
                    time.sleep(DELAY)
                due = max(due + size / RATE, time.monotonic())
                time.sleep(max(due - time.monotonic(), 0))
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
        self._far = [
            "env",
            f"AWS_ENDPOINT_URL=http://127.0.0.1:{DistantLink(minio.port).server_address[1]}",
        ]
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
            command = [*self._far * (tool == "far"), str(self.program), "copy", "--quiet"]
            ends = [str(local), f"s3://bench/{tool}"]
        subprocess.run([*command, *(ends if upward else ends[::-1])], check=True)

    def restore(self, source: object, tool: str) -> None:
        self.ckpt("", "restore", "--from", source, prefix=self._far * (tool == "far"))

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
        for run in range(options.runs):
            pair = ["far", "ckpt"] if run % 2 else ["ckpt", "far"]
            bench.round([TOOLS[0], *pair, TOOLS[1]])
    print(f"{bench.stored_bytes / 1e9:.2f} GB stored\n")
    heading("", *TOOLS, "ckpt", "Against the faster", "ckpt, far away", "Share of its rate")
    for step in ("upload", "download", "restore"):
        gain = min(bench.ratio(f"{tool} {step}", f"ckpt {step}") for tool in TOOLS)
        share = bench.ratio(f"ckpt {step}", f"far {step}")
        cells = [bench.cell(f"{tool} {step}") for tool in (*TOOLS, "ckpt")]
        row(step, *cells, f"{gain:.2f}x", bench.cell(f"far {step}"), f"{share:.0%}")


if __name__ == "__main__":
    main()
