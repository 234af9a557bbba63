"""podman's checkpoint and restore, with CRIU and with ckpt's stand-in. Run it as root.

The container is the sample job, with that much host memory and no GPU. Each checkpoint is synced,
and each restore starts with a cold page cache.
"""

import os
from pathlib import Path

from benchmark import Benchmark, drop_page_cache, heading, make_parser
from containers import IMAGE, Podman, make_image
from harness import GIB, wait_until


def measure(bench: Benchmark, podman: Podman, name: str, criu: Path) -> None:
    with bench.timed(f"{name} checkpoint"):
        podman("container", "checkpoint", "job", criu=criu)
        os.sync()
    images = Path(podman("inspect", "--format={{.State.CheckpointPath}}", "job").strip())
    bench.samples[f"{name} size"].append(sum(file.stat().st_size for file in images.iterdir()))
    drop_page_cache()
    with bench.timed(f"{name} restore"):
        podman("container", "restore", "job", criu=criu)
    before = podman("logs", "job").count("check passed")
    podman("kill", "--signal=USR1", "job")
    wait_until(lambda: podman("logs", "job").count("check passed") > before, "a check", 60, 0.2)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mebibytes", type=int, default=2048)
    options = parser.parse_args()
    programs = {
        "CRIU": options.tree / "libexec/ckpt/criu",
        "ckpt": options.tree / "libexec/ckpt/bin",
    }
    with Benchmark(options) as bench:
        archive, settings = bench.disk / "image.tar", bench.disk / "criu.conf"
        make_image(options.tree, bench.disk / "root", archive)
        podman = Podman(bench.disk / "podman", dict(os.environ))
        bench.callback(podman.end)
        podman.load(archive)
        job = ["sample_job", "--gpu-mem", "0", "--host-mem", f"{options.mebibytes}M"]
        # Plain CRIU would otherwise need iptables, to lock a network that has no way out.
        settings.write_text("network-lock skip\n")
        network = ["--network=none", f"--annotation=org.criu.config={settings}"]
        podman("run", "--detach", "--name=job", *network, IMAGE, *job)
        wait_until(lambda: "ready" in podman("logs", "job"), "the job", 120, 0.5)
        for _ in bench.runs:
            for label, criu in programs.items():
                measure(bench, podman, label, criu)
    heading("", *programs, "Ratio")
    for what, unit, scale in (("checkpoint", "s", 1), ("restore", "s", 1), ("size", "GiB", GIB)):
        bench.ratio_row(what, f"CRIU {what}", f"ckpt {what}", unit, scale)


if __name__ == "__main__":
    main()
