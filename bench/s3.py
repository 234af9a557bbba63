"""Times ckpt with a real S3 server on loopback, beside rclone and s5cmd. Run it as root.

Both tools must be on the PATH. The server keeps its objects on tmpfs, and this host's copies are on
disk, with a cold page cache. A download is synced, as ckpt's is, unless it is only to be restored.
The proxy that makes the distance takes cores from ckpt, so it also runs without its limits.
The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
"""

import contextlib
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import disk
from far_link import FarLink
from harness import Job, memory_job, torch_job
from minio import Minio, without_aws
from report import Report, heading, make_parser, row

TOOLS = ("rclone", "s5cmd")
STEPS = ("upload", "download", "restore")
# Seconds for each request, and bytes a second for each connection.
LINKS = {"far": (0.03, 80e6), "near": (0, math.inf)}


class Bench(Report):
    def __init__(
        self, tree: Path, job: Job, directory: Path, minio: Minio, ports: dict[str, int]
    ) -> None:
        super().__init__(tree)
        self._job, self._minio = job, minio
        self._snapshot, self._copy = directory / "snapshot", directory / "copy"
        saved = self.ckpt("save", "save", "--pid", job.pid, "--to", self._snapshot, "--stop")
        self.stored_bytes = int(saved["stored_bytes"])
        job.reap()
        endpoint = minio.env["AWS_ENDPOINT_URL"]
        self._prefixes = {
            name: ["env", f"AWS_ENDPOINT_URL=http://127.0.0.1:{port}"]
            for name, port in ports.items()
        }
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

    def save(self, tool: str) -> None:
        flags = "--pid", self._job.pid, "--to", "s3://bench/saved", "--stop"
        self.ckpt(f"{tool} save", "save", *flags, prefix=self._prefixes.get(tool, []))
        self.ckpt("", "delete", "s3://bench/saved")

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
            if tool in TOOLS:
                self._job.end()
            else:
                self.save(tool)
                self._job.reap()
            shutil.rmtree(self._copy, ignore_errors=True)
        for tool in tools:
            self.ckpt("", "delete", f"s3://bench/{tool}")
        # The server would keep them for minutes, and so fill the RAM.
        for deleted in self._minio.directory.glob(".minio.sys/tmp/.trash/*"):
            shutil.rmtree(deleted, ignore_errors=True)


def print_tables(bench: Bench, tools: Sequence[str]) -> None:
    print(f"{bench.stored_bytes / 1e9:.2f} GB stored\n")
    if tools:
        heading("", *tools, "ckpt", "Against the faster")
        for step in STEPS:
            gain = min(bench.ratio(f"{tool} {step}", f"ckpt {step}") for tool in tools)
            row(step, *(bench.cell(f"{tool} {step}") for tool in (*tools, "ckpt")), f"{gain:.2f}x")
        print()
    heading("", "Direct", "Proxy without limits", "Far away", "Of the direct rate")
    for step in (*STEPS, "save"):
        cells = [bench.cell(f"{way} {step}") for way in ("ckpt", "near", "far")]
        row(step, *cells, f"{bench.ratio(f'ckpt {step}', f'far {step}'):.0%}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--host-only", type=int, metavar="MIB")
    parser.add_argument("--track", action="store_true", help="start the job with the tracker")
    parser.add_argument("--encrypt", action="store_true")
    parser.add_argument("--against", nargs="*", choices=TOOLS, default=TOOLS)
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
        program = options.tree / "bin/ckpt"
        if options.encrypt:
            subprocess.run([program, "keygen", "--quiet", directory / "key"], check=True)
            os.environ["CKPT_ENCRYPT_KEY"] = str(directory / "key")
        links = {name: FarLink(minio.port, *limits) for name, limits in LINKS.items()}
        for link in links.values():
            stack.callback(link.stop)
        command = memory_job(options.host_only) if options.host_only else torch_job("llama")
        job = Job(
            [*[program, "run", "--track", "--"] * options.track, *command], directory / "job.log"
        )
        stack.callback(job.end)
        ports = {name: link.port for name, link in links.items()}
        bench = Bench(options.tree, job.wait_ready(), directory, minio, ports)
        ways = ["ckpt", *LINKS]
        for _ in range(options.runs):
            bench.round([*options.against[:1], *ways, *options.against[1:]])
            ways.append(ways.pop(0))
    print_tables(bench, options.against)


if __name__ == "__main__":
    main()
