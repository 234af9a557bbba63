"""podman's checkpoint and restore, with CRIU and with ckpt's stand-in. Run it as root.

The container is the sample job, with that much host memory and no GPU. Each checkpoint is synced,
and each restore starts with a cold page cache.
"""

import os
import tempfile
from pathlib import Path

import disk
from containers import IMAGE, Podman, make_image
from harness import wait_until
from report import Report, heading, make_parser, row


def measure(report: Report, podman: Podman, name: str, criu: Path) -> None:
    with report.timed(f"{name} checkpoint"):
        podman("container", "checkpoint", "job", criu=criu)
        os.sync()
    images = Path(podman("inspect", "--format={{.State.CheckpointPath}}", "job").strip())
    report.samples[f"{name} size"].append(sum(file.stat().st_size for file in images.iterdir()))
    disk.drop_page_cache()
    with report.timed(f"{name} restore"):
        podman("container", "restore", "job", criu=criu)
    before = podman("logs", "job").count("check passed")
    podman("kill", "--signal=USR1", "job")
    wait_until(lambda: podman("logs", "job").count("check passed") > before, "a check", 60, 0.2)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--mebibytes", type=int, default=2048)
    options = parser.parse_args()
    report = Report(options.tree)
    programs = {
        "CRIU": options.tree / "libexec/ckpt/criu",
        "ckpt": options.tree / "libexec/ckpt/bin",
    }
    with tempfile.TemporaryDirectory(dir=options.disk) as name:
        directory = Path(name)
        make_image(options.tree, directory / "root", directory / "image.tar")
        podman = Podman(directory / "podman", dict(os.environ))
        try:
            podman.load(directory / "image.tar")
            job = ["sample_job", "--gpu-mem", "0", "--host-mem", f"{options.mebibytes}M"]
            # Plain CRIU would otherwise need iptables, to lock a network that has no way out.
            (directory / "criu.conf").write_text("network-lock skip\n")
            network = ["--network=none", f"--annotation=org.criu.config={directory}/criu.conf"]
            podman("run", "--detach", "--name=job", *network, IMAGE, *job)
            wait_until(lambda: "ready" in podman("logs", "job"), "the job", 120, 0.5)
            for _ in range(options.runs):
                for label, criu in programs.items():
                    measure(report, podman, label, criu)
        finally:
            podman.end()
    heading("", *programs, "Ratio")
    for what, unit, scale in (
        ("checkpoint", "s", 1),
        ("restore", "s", 1),
        ("size", "GiB", 1 << 30),
    ):
        cells = [report.cell(f"{label} {what}", unit, scale) for label in programs]
        row(what, *cells, f"{report.ratio(f'ckpt {what}', f'CRIU {what}'):.2f}")


if __name__ == "__main__":
    main()
