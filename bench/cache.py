"""Times a restore from a bucket whose snapshot is in the cache, beside one from a directory.

Run it as root. The server is a MinIO on loopback. Both copies are on disk, with a warm page cache,
as for the second pod on a node. The job is the reference job, which needs a GPU, or else one with
that many MiB of host memory.
"""

import os

from benchmark import Benchmark, heading, make_parser, reference_job

REMOTE = "s3://bench/snapshot"


def main() -> None:
    options = make_parser(__doc__, host_only=True).parse_args()
    os.umask(0o077)
    with Benchmark(options) as bench:
        bench.serve_bucket("bench")
        job = bench.start(reference_job(options)).wait_ready()
        local = bench.disk / "snapshot"
        bench.stop("save", job, local)
        bench.ckpt("upload", "copy", local, REMOTE)
        ways: dict[str, list[object]] = {
            "directory": [local],
            "cache": [REMOTE, "--cache", bench.disk / "cache"],
        }
        # The first round fills the cache. After that, each way is first in turn.
        order = list(ways)
        for prefix in ["first ", *[""] * options.runs]:
            for name in order:
                bench.restore(prefix + name, job, *ways[name])
                job.end()
            order.reverse()
    heading("", "From a directory", "From the cache", "Ratio")
    bench.ratio_row("restore", "directory", "cache")


if __name__ == "__main__":
    main()
