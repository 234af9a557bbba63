"""Times ckpt with a real S3 server on loopback, beside rclone and s5cmd. Run it as root.

Both tools must be on the PATH. The server keeps its objects on tmpfs, and this host's copies are on
disk, with a cold page cache. A download is synced, as ckpt's is, unless it is only to be restored.
The proxy that makes the distance takes cores from ckpt, so it also runs without its limits.
The job is the reference job, which needs a GPU, or else one with that many MiB of host memory.
"""

import math
import os
import shutil
import subprocess
from collections.abc import Sequence

from benchmark import Benchmark, drop_page_cache, heading, make_parser, reference_job, row
from far_link import FarLink

TOOLS = ("rclone", "s5cmd")
STEPS = ("upload", "download", "restore")
# Seconds for each request, and bytes a second for each connection.
LINKS = {"far": (0.03, 80e6), "near": (0, math.inf)}


class Transfers(Benchmark):
    def prepare(self) -> None:
        """Starts the server and the proxies, and saves the job."""
        self._minio = minio = self.serve_bucket("bench")
        if self.options.encrypt:
            os.environ["CKPT_ENCRYPT_KEY"] = str(self.make_key())
        self._prefixes: dict[str, list[str]] = {}
        for name, limits in LINKS.items():
            link = FarLink(minio.port, *limits)
            self.callback(link.stop)
            self._prefixes[name] = ["env", f"AWS_ENDPOINT_URL=http://127.0.0.1:{link.port}"]

        run = ["--track"] if self.options.track else None
        self._job = self.start(reference_job(self.options), run).wait_ready()
        self._snapshot, self._copy = self.disk / "snapshot", self.disk / "copy"
        self.stored_bytes = self.stop("save", self._job, self._snapshot)["stored_bytes"]
        endpoint = minio.env["AWS_ENDPOINT_URL"]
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
            ends = [str(local), f"s3://bench/{tool}"]
        ends = ends if upward else ends[::-1]
        if tool in TOOLS:
            subprocess.run([*command, *ends], check=True)
        else:
            self.ckpt("copy", "copy", *ends, prefix=self._prefixes.get(tool, []))

    def round(self, tools: list[str]) -> None:
        """The tools take turns at each step, since the kernel hands out memory that was freed a
        moment ago faster than other memory."""
        for tool in tools:
            drop_page_cache()
            with self.timed(f"{tool} upload"):
                self.transfer(tool, upward=True)
        for tool in tools:
            with self.timed(f"{tool} download"):
                self.transfer(tool, upward=False)
                os.sync()
            shutil.rmtree(self._copy)
        for tool in tools:
            prefix = self._prefixes.get(tool, [])
            with self.timed(f"{tool} restore"):
                if tool in TOOLS:
                    self.transfer(tool, upward=False)
                source = self._copy if tool in TOOLS else f"s3://bench/{tool}"
                self.ckpt("restore", "restore", "--from", source, prefix=prefix)
            self._job.check()
            if tool in TOOLS:
                self._job.end()
            else:
                self.stop(f"{tool} save", self._job, "s3://bench/saved", prefix=prefix)
                self.ckpt("delete", "delete", "s3://bench/saved")
            shutil.rmtree(self._copy, ignore_errors=True)
        for tool in tools:
            self.ckpt("delete", "delete", f"s3://bench/{tool}")
        # The server would keep them for minutes, and so fill the RAM.
        for deleted in self._minio.directory.glob(".minio.sys/tmp/.trash/*"):
            shutil.rmtree(deleted, ignore_errors=True)


def print_tables(bench: Transfers, tools: Sequence[str]) -> None:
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
    parser = make_parser(__doc__, host_only=True)
    parser.add_argument("--track", action="store_true", help="start the job with the tracker")
    parser.add_argument("--encrypt", action="store_true")
    parser.add_argument("--against", nargs="*", choices=TOOLS, default=TOOLS)
    options = parser.parse_args()
    os.umask(0o077)
    with Transfers(options) as bench:
        bench.prepare()
        ways = ["ckpt", *LINKS]
        for _ in bench.runs:
            bench.round([*options.against[:1], *ways, *options.against[1:]])
            ways.append(ways.pop(0))
    print_tables(bench, options.against)


if __name__ == "__main__":
    main()
