"""Root file systems and podman, for the benchmarks and the end-to-end tests."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from harness import SOURCE, descendants, has_ended, name_of, wait_until

# Where tools/setup/install-deps.sh puts them.
ENGINES = SOURCE / ".deps/engines"
IMAGE = "localhost/job:test"


def engine(name: str) -> Path:
    """The one that was fetched, or else the host's. If there is neither, it does not exist."""
    places = f"{ENGINES}/bin:{os.environ['PATH']}:/usr/sbin"
    return Path(shutil.which(name, path=places) or ENGINES / "bin" / name)


RUNC = Path(os.environ.get("CKPT_RUNC", engine("runc")))
PODMAN = engine("podman")


def make_image(tree: Path, root: Path, archive: Path, name: str = IMAGE) -> None:
    """BusyBox and the sample job, without a driver. `root` gets the files too."""
    program = tree / "bin/sample_job"
    (root / "bin").mkdir(parents=True)
    shutil.copy(program, root / "bin")
    needs = subprocess.check_output(["ldd", program, tree / "sim/libcuda.so.1"], text=True)
    for library in re.findall(r"(/\S+) \(", needs):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    for path in ("etc/shipped", "etc/unwanted", "etc/cache/old", "etc/models/small/weights"):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("of the image\n")
    subprocess.run([SOURCE / "tools/kubernetes/pack-image.sh", root, name, archive], check=True)


def await_podmans_cleanup() -> None:
    """After a container's end, its conmon notes that, and runs a podman that mounts the storage."""

    def is_at_work(pid: int) -> bool:
        return name_of(pid) in ("conmon", "podman") and not has_ended(pid)

    wait_until(lambda: not any(map(is_at_work, descendants(os.getpid()))), "podman's cleanup")


class Podman:
    """With all its state under `directory`."""

    def __init__(self, directory: Path, env: dict[str, str]) -> None:
        directory.mkdir()
        self._directory = directory
        (directory / "policy.json").write_text(
            json.dumps({"default": [{"type": "insecureAcceptAnything"}]})
        )
        (directory / "containers.conf").write_text(
            "[containers]\ndefault_ulimits = []\nlog_driver = 'k8s-file'\n"
            "[engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\nruntime = 'runc'\n"
            f"lock_type = 'file'\nconmon_path = ['{engine('conmon')}']\n"
            "helper_binaries_dir = ['/usr/lib/podman']\n"
            f"[engine.runtimes]\nrunc = ['{RUNC}']\n"
        )
        self._env = env | {
            "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
            "CONTAINERS_CONF": str(directory / "containers.conf"),
        }

    def __call__(self, *arguments: object, criu: Path | None = None) -> str:
        """`criu` is the directory in which podman is to find that."""
        places = [f"--{name}={self._directory / name}" for name in ("root", "runroot", "tmpdir")]
        path = os.pathsep.join([*[str(criu)] * bool(criu), self._env["PATH"]])
        command = [str(PODMAN), *places, *map(str, arguments)]
        return subprocess.check_output(
            command, env=self._env | {"PATH": path}, text=True, timeout=300
        )

    def load(self, archive: Path) -> None:
        self(
            "load",
            "--quiet",
            "--signature-policy",
            self._directory / "policy.json",
            "--input",
            archive,
        )

    def end(self) -> None:
        self("rm", "--all", "--force", "--time=0")
        await_podmans_cleanup()
        subprocess.run(["umount", "--quiet", self._directory / "root/overlay"], check=False)
