"""Root file systems, runc and podman, for the benchmarks and the end-to-end tests."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import SOURCE, descendants, has_ended, name_of, unique_name, wait_until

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


def make_bundle(bundle: Path, command: Sequence[str], volumes: Mapping[str, Path]) -> None:
    """With the host's programs, and its GPU if it has one. `volumes` are by their mount points."""
    root = bundle / "rootfs"
    root.mkdir(parents=True)
    subprocess.run([RUNC, "spec"], cwd=bundle, check=True)
    spec = json.loads((bundle / "config.json").read_text())
    spec["root"]["readonly"] = False
    spec["process"] |= {"terminal": False, "rlimits": [], "args": command}
    passed = [name for name in os.environ if name.endswith("_PATH") or name == "SIM_GPU_DIR"]
    spec["process"]["env"] += [f"{name}={os.environ[name]}" for name in passed]
    (root / "tmp").mkdir()
    for top in map(
        Path, sorted({"/usr", "/etc", "/bin", "/lib", "/lib64", sys.prefix, str(SOURCE)})
    ):
        if top.is_symlink():
            (root / top.name).symlink_to(os.readlink(top))
        else:
            mount = {"destination": str(top), "source": str(top), "options": ["rbind", "ro"]}
            spec["mounts"].append(mount)
    for point, source in volumes.items():
        spec["mounts"].append({"destination": point, "source": str(source), "options": ["rbind"]})
    spec["linux"]["devices"] = []
    for node in filter(Path.is_char_device, Path("/dev").glob("nvidia*")):
        number = node.stat().st_rdev
        device = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
        spec["linux"]["devices"].append(device | {"path": str(node)})
        spec["linux"]["resources"]["devices"].append(device | {"allow": True, "access": "rw"})
    (bundle / "config.json").write_text(json.dumps(spec))


class RuncContainer:
    """The container of `bundle`, under a runc that finds the stand-in for CRIU of `tree`."""

    def __init__(self, bundle: Path, tree: Path, log: Path, env: Mapping[str, str]) -> None:
        self._bundle, self._log, self._name = bundle, log, unique_name()
        self._env = {**env, "PATH": f"{tree}/libexec/ckpt/bin:{env['PATH']}"}

    def __call__(self, *arguments: object) -> None:
        command = [RUNC, "--root", self._bundle / "state", *arguments, self._name]
        with self._log.open("a") as output:
            subprocess.run(
                list(map(str, command)),
                cwd=self._bundle,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                check=True,
                timeout=300,
            )

    def start(self, *arguments: object) -> int:
        """For `run` or `restore`. Returns the PID of the first process."""
        file = self._bundle / "pid"
        self(*arguments, "--detach", "--pid-file", file)
        return int(file.read_text())

    def delete(self) -> None:
        self("delete", "--force")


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
