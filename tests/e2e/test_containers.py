"""Whole containers under the real runc and podman."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from containers import IMAGE, PODMAN, RUNC, Podman
from harness import descendants, signal_all, unique_name, wait_until
from rig import BUILD, REAL_GPU, need

HELPERS = BUILD / "libexec/ckpt/bin"
JOB = "sample_job --gpu-mem 12M --host-mem 2M"
DRIVER = "/lib/x86_64-linux-gnu/libcuda.so.1"

pytestmark = pytest.mark.skipif(REAL_GPU, reason="mocks the driver's mounts")


class Container:
    """A bundle as an engine makes it, with an overlay for its root. Its GPU comes as by CDI."""

    runtime = RUNC

    def __init__(self, rig, image, name, script=f"exec {JOB}", gpu_node="nvidia0"):
        self.rig, self.bundle, self.log = rig, rig.path(name), rig.new_log()
        self.id = f"{unique_name()}-{name}"
        for directory in ("rootfs", "upper", "work", "shm"):
            (self.bundle / directory).mkdir(parents=True)
        layers = f"lowerdir={image}/root,upperdir={self.bundle}/upper,workdir={self.bundle}/work"
        subprocess.run(
            ["mount", "-t", "overlay", "-o", layers, "overlay", self.bundle / "rootfs"], check=True
        )
        rig.callback(subprocess.run, ["umount", "--lazy", self.bundle / "rootfs"], check=False)
        rig.callback(self.delete)
        self.runc("spec")
        self.spec = spec = json.loads((self.bundle / "config.json").read_text())
        spec |= {
            "hostname": name,
            "root": {"path": "rootfs"},
            "annotations": {"ckpt/values": "NAME"},
        }
        spec["process"] |= {"terminal": False, "rlimits": [], "args": ["sh", "-c", script]}
        spec["process"]["env"] = ["PATH=/bin", f"SIM_GPU_DIR={rig.gpu}", f"NAME={name}"]
        spec["mounts"] = [one for one in spec["mounts"] if one["destination"] != "/dev/shm"]
        self.bind(self.bundle / "shm", "/dev/shm")
        self.bind(rig.gpu, rig.gpu)
        self.bind(BUILD / "sim/libcuda.so.1", DRIVER)
        spec["linux"]["devices"] = [
            {"path": f"/dev/{gpu_node}", "type": "c", "major": 1, "minor": 5}
        ]

    def bind(self, source, destination):
        mount = {"destination": str(destination), "source": str(source), "options": ["bind"]}
        self.spec["mounts"].append(mount | {"type": "bind"})

    def runc(self, *arguments, program=None, code=0, env=None):
        program = program or self.runtime
        env = {"CKPT_RUNC": self.runtime} | (env or {})
        path = f"{HELPERS}:{Path(RUNC).parent}:{os.environ['PATH']}"
        with self.log.open("a") as log:
            status = subprocess.call(
                list(map(str, [program, "--root", self.rig.path("runc"), *arguments])),
                cwd=self.bundle,
                env=self.rig.environment({"PATH": path} | env, None),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=120,
            )
        assert code in (None, status), self.log.read_text()

    def state(self):
        command = [self.runtime, "--root", self.rig.path("runc"), "state", self.id]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout or "{}")

    @property
    def pid(self):
        return self.state()["pid"]

    def start(self, *verb, **options):
        (self.bundle / "config.json").write_text(json.dumps(self.spec))
        self.runc(*(verb or ["run", "--detach"]), self.id, **options)
        if not verb:
            wait_until(lambda: "ready on the GPU" in self.log.read_text(), "the job")
        return self

    def start_from(self, location, code=0):
        self.spec["annotations"]["ckpt/restore-from"] = str(location)
        return self.start_as_pod(code)

    def start_as_pod(self, code=0):
        """As containerd has the wrapper do it."""
        tenants = self.rig.path("tenants.json")
        if not tenants.exists():
            tenants.write_text(json.dumps({"*": {"locations": [f"{self.rig.root}/{{namespace}}"]}}))
        self.spec["annotations"].setdefault("io.kubernetes.cri.sandbox-namespace", "team")
        options = {"program": HELPERS / "ckpt-runtime", "env": {"CKPT_TENANTS": tenants}}
        self.start("create", "--bundle", self.bundle, code=code, **options)
        if code == 0:
            self.runc("start", self.id, **options)
        return self

    def output_of(self, script):
        command = [
            self.runtime,
            "--root",
            self.rig.path("runc"),
            "exec",
            self.id,
            "sh",
            "-c",
            script,
        ]
        return subprocess.check_output(command, text=True)

    def check(self, pid=None):
        before = self.log.read_text().count("check passed")
        os.kill(pid or self.pid, signal.SIGUSR1)
        wait_until(lambda: self.log.read_text().count("check passed") > before, "a check")

    def delete(self):
        if pid := self.state().get("pid"):
            signal_all([pid], signal.SIGKILL)
        self.runc("delete", "--force", self.id, code=None)
        with contextlib.suppress(ChildProcessError):
            if pid:
                os.waitpid(pid, 0)


def test_runc_checkpoints_and_restores_through_the_stand_in(rig, image):
    container = Container(rig, image, "one").start()
    for _ in range(2):
        container.runc("checkpoint", "--image-path", rig.path(), container.id)
        assert container.state() == {}
        assert rig.ckpt("inspect", rig.path())["engine"] == "stream"
        assert not any(path.is_dir() for path in rig.path().iterdir())
        container.start("restore", "--detach", "--image-path", rig.path())
        container.check()
    assert container.id in Path(f"/proc/{container.pid}/cgroup").read_text()


def test_a_container_whose_output_had_no_reader_gets_its_runtimes(rig, image):
    script = "trap 'echo check passed' USR1; echo ready; while :; do sleep 60 & wait; done"
    container = Container(rig, image, "one", script)
    (container.bundle / "config.json").write_text(json.dumps(container.spec))
    start = [RUNC, "--root", rig.path("runc"), "run", "--detach", container.id]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(start, cwd=container.bundle, **streams) as runc:
        assert runc.stdout.readline() == b"ready\n"
    container.runc("checkpoint", "--image-path", rig.path(), container.id)
    container.start("restore", "--detach", "--image-path", rig.path())
    container.check()


def test_check_counts_a_containers_changed_files(rig, image):
    container = Container(rig, image, "one").start()
    many = container.bundle / "rootfs/many"
    many.mkdir()
    (many / "first").touch()
    for number in range(50_000):
        os.link(many / "first", many / str(number))
    assert "too-big" in rig.ckpt("check", "--pid", container.pid, code=3).ids


def test_images_may_have_the_name_that_the_runtime_wrapper_gives_its_own(rig, image):
    container = Container(rig, image, "one").start()
    images = container.bundle / "ckpt-images"
    container.runc("checkpoint", "--image-path", images, container.id)
    container.start("restore", "--detach", "--image-path", images)
    container.check()


def test_a_paused_container_is_saved_and_stays_paused(rig, image):
    container = Container(rig, image, "one").start()
    container.runc("pause", container.id)
    container.runc("checkpoint", "--leave-running", "--image-path", rig.path(), container.id)
    assert container.state()["status"] == "paused"
    assert "job-stopped" in rig.ckpt("check", "--pid", container.pid, code=3).ids
    rig.ckpt("save", "--pid", container.pid, "--to", rig.path("other"), code=3).says("unpause")
    container.runc("resume", container.id)
    container.check()
    rig.ckpt("verify", rig.path())


def test_a_failed_checkpoint_leaves_the_container_running(rig, image, mount):
    container = Container(rig, image, "one", f"exec {JOB} --gpu-mem 40M").start()
    places = ["--image-path", mount("8M") / "images", "--work-path", rig.path("work")]
    container.runc("checkpoint", *places, container.id, code=1)
    assert "space" in (rig.path("work") / "dump.log").read_text()
    container.check()


def test_a_checkpoint_whose_runtime_dies_leaves_the_container_running(rig, image):
    container = Container(rig, image, "one", f"exec {JOB} --gpu-mem 40M").start()
    rig.set("copy-delay-us", 100_000)
    command = [RUNC, "--root", rig.path("runc"), "checkpoint", "--image-path", rig.path()]
    env = rig.environment({"PATH": f"{HELPERS}:{os.environ['PATH']}"}, None)
    with rig.driver_held_in("Checkpoint"):
        runtime = subprocess.Popen([*command, container.id], cwd=container.bundle, env=env)
        wait_until(lambda: list(rig.path().glob(".ckpt-partial*")), "the save to begin")
        runtime.kill()
        runtime.wait()
    wait_until(lambda: not list(rig.path().glob(".ckpt-partial*")), "the rollback")
    rig.set("copy-delay-us", 0)
    container.check()
    assert not list(rig.path().rglob("manifest.json"))


def test_what_a_container_would_lose_is_refused_beforehand(rig, image):
    container = Container(rig, image, "one", f"exec 3</etc/unwanted; rm /etc/unwanted; exec {JOB}")
    options = ["--detach", "--pid-file", rig.path("visitor")]
    container.start().runc("exec", *options, container.id, *JOB.split())
    # It has become our child, and the container cannot end until that is reaped.
    rig.adopt(int(rig.path("visitor").read_text()), container.log)
    wait_until(lambda: container.log.read_text().count("ready on the GPU") == 2, "the visitor")
    refusal = rig.ckpt("check", "--pid", container.pid, code=3).says("/etc/unwanted", "`exec`")
    assert set(refusal.ids) == {"stray-helper", "undumpable"}


def test_what_the_stand_in_does_not_handle_goes_to_criu(rig, image):
    container = Container(rig, image, "one", "exec sample_job --gpu-mem 0 --host-mem 8M")
    rig.path("runc.conf").write_text("network-lock skip\n")
    container.spec["annotations"]["org.criu.config"] = str(rig.path("runc.conf"))
    (container.bundle / "config.json").write_text(json.dumps(container.spec))
    command = [RUNC, "--root", rig.path("runc"), "run", "--detach", container.id]
    subprocess.run(
        command,
        cwd=container.bundle,
        check=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    checkpoint = ["checkpoint", "--tcp-established", "--image-path", rig.path(), container.id]
    container.runc(*checkpoint, env={"CKPT_ENCRYPT_KEY": rig.path("key")}, code=1)
    container.runc(*checkpoint)
    assert list(rig.path().glob("pages-*.img")) and not rig.path("snap/manifest.json").exists()
    container.start("restore", "--detach", "--tcp-established", "--image-path", rig.path())
    assert container.state()["status"] == "running"


WRITER = (
    "echo mine >/etc/shipped; rm /etc/unwanted; rm -r /etc/cache; mkdir /etc/cache;"
    "echo new >/etc/cache/new; ln -s shipped /etc/link; echo shared >/dev/shm/state;"
    "rm -r /etc/models; ln -s cache /etc/models;"
    f"exec 3>>/tmp/log 4</dev/shm/state; exec {JOB}"
)
LOOK = "cat /etc/link /etc/cache/* /etc/models/* /dev/shm/state; ls -A / /etc"


def test_a_container_saved_from_the_host_starts_others(rig, image):
    original = Container(rig, image, "one", WRITER).start()
    snapshot = rig.path("team/warm")
    rig.ckpt("save", "--pid", original.pid, "--to", snapshot)
    original.check()
    assert not any(
        "busybox" in file["path"] for file in rig.ckpt("inspect", snapshot)["saved_files"]
    )
    copy = Container(rig, image, "two", WRITER, gpu_node="nvidia3").start_from("warm")
    assert "ready" not in copy.log.read_text() and "ckpt" not in copy.log.read_text()
    copy.check()
    assert copy.output_of(LOOK) == original.output_of(LOOK)
    assert copy.output_of("hostname; ls /dev/nvidia*").split() == ["two", "/dev/nvidia3"]
    own = Path(f"/proc/{copy.pid}/mountinfo").read_text().splitlines()
    assert all(copy.id in mount for mount in own if " /sys/fs/cgroup/memory " in mount)
    assert "NAME=two" in Path(f"/proc/{copy.pid}/fd/999").read_text()


def test_a_containers_memory_waits_in_a_fork_that_its_first_process_never_sees(rig, image):
    script = f"exec {JOB} --host-mem 48M"
    original = Container(rig, image, "one", script).start()
    saved = rig.ckpt("save", "--pid", original.pid, "--to", rig.path("team/warm"), "--verbose")
    assert "waits in a fork" in saved.stderr
    assert descendants(original.pid) == [original.pid]
    original.check()
    Container(rig, image, "two", script).start_from("warm").check()


def test_ckpt_restores_a_container_where_it_was(rig, image):
    container = Container(rig, image, "one", WRITER).start()
    pid = container.pid
    assert rig.ckpt("save", "--pid", pid, "--to", rig.path(), "--stop").ids == []
    os.waitpid(pid, 0)
    root = container.bundle / "rootfs"
    for name in ("shipped", "unwanted"):
        (root / "etc" / name).write_text("newer")
    logs = ["--stdout", container.log, "--stderr", container.log]
    rig.restore(*logs, code=3).says("etc/shipped", "--restore-files")
    job = rig.adopt(rig.restore(*logs, "--restore-files")["pid"], container.log)
    aside = {file.name: file.read_text() for file in root.glob(".ckpt-aside-*/etc/*")}
    assert aside == {"shipped": "newer", "unwanted": "newer"}
    container.check(job.pid)
    assert Path(f"/proc/{job.pid}/root/etc/link").read_text() == "mine\n"
    assert socket.gethostname() != "one"


def test_device_nodes_that_a_hook_has_bound_stay(rig, image):
    """This hook is not NVIDIA's, and so nothing says which nodes the copy is to have."""

    def with_hook(name):
        container = Container(rig, image, name)
        node = container.bundle / "rootfs/dev/nvidia-uvm"
        binding = f"touch {node} && mount --bind /dev/zero {node}"
        hook = f"nsenter -m -t $(jq .pid) sh -c '{binding}' || true"
        container.spec["hooks"] = {
            "prestart": [{"path": "/bin/sh", "args": ["sh", "-c", hook], "env": ["PATH=/usr/bin"]}]
        }
        return container

    question = "test -c /dev/nvidia-uvm && echo there"
    original = with_hook("one").start()
    assert original.output_of(question) == "there\n"
    rig.ckpt("save", "--pid", original.pid, "--to", rig.path("team/warm"))
    assert with_hook("two").start_from("warm").output_of(question) == "there\n"


def test_a_snapshot_gives_a_container_no_more_than_its_own_spec(rig, image):
    original = Container(rig, image, "one").start()
    for namespace in ("team", "other"):
        rig.ckpt("save", "--pid", original.pid, "--to", rig.path(f"{namespace}/warm"))
    changes = {
        "set of capabilities": lambda spec: spec["process"]["capabilities"]["bounding"].pop(),
        "another user": lambda spec: spec["process"].update(user={"uid": 5, "gid": 5}),
        "seccomp": lambda spec: spec["linux"].update(seccomp={"defaultAction": "SCMP_ACT_ALLOW"}),
        "masked": lambda spec: spec["linux"]["maskedPaths"].append("/proc/cmdline"),
        "set of mounts": lambda spec: spec["mounts"][-2]["options"].append("ro"),
        "another set of mounts": lambda spec: spec["mounts"].append(
            {"destination": "/dev/nvidia-x", "source": str(rig.gpu), "options": ["bind"]}
        ),
        "working directory": lambda spec: spec["process"].update(cwd="/etc"),
        "write to its root": lambda spec: spec["root"].update(readonly=True),
    }
    for number, (reason, change) in enumerate(changes.items()):
        copy = Container(rig, image, f"copy-{number}")
        change(copy.spec)
        assert reason in copy.start_from("warm", code=1).log.read_text()
        assert copy.state() == {}

    rig.path("team/link").symlink_to("../other/warm")
    copy = Container(rig, image, "nosy")
    for location in ("../other/warm", rig.path("other/warm"), "link", "../team-b", "s3://b/team"):
        copy.log.write_text("")
        assert "not among the locations" in copy.start_from(location, code=3).log.read_text()
    copy.bind(rig.path("team"), "/mnt")
    assert "could write" in copy.start_from("warm", code=3).log.read_text()


def test_a_snapshot_from_the_hosts_network_does_not_lead_there(rig, image):
    def in_network_of(pid, name):
        container = Container(rig, image, name)
        (network,) = (n for n in container.spec["linux"]["namespaces"] if n["type"] == "network")
        network["path"] = f"/proc/{pid}/ns/net"
        return container

    original = in_network_of(os.getpid(), "one").start()
    rig.ckpt("save", "--pid", original.pid, "--to", rig.path("team/warm"))
    original.delete()
    copy = in_network_of(Container(rig, image, "sandbox").start().pid, "two")
    assert "host's net namespace" in copy.start_from("warm", code=1).log.read_text()


def test_a_restore_that_fails_on_the_gpu_leaves_the_root_as_it_was(rig, image):
    original = Container(rig, image, "one", WRITER).start()
    rig.ckpt("save", "--pid", original.pid, "--to", rig.path("team/warm"))
    rig.set("fail-Restore", 999)
    copy = Container(rig, image, "two", WRITER).start_from("warm", code=1)
    files = [
        copy.bundle / "rootfs/etc" / name
        for name in ("shipped", "unwanted", "cache/old", "models/small/weights")
    ]
    assert {file.read_text() for file in files} == {"of the image\n"}
    assert list((copy.bundle / "shm").iterdir()) == []


def test_podman_exports_a_checkpoint_and_imports_it(rig, image):
    need(PODMAN)
    # podman gives its runtime no variables but PATH, and the simulated driver needs some.
    helpers = rig.path("bin")
    helpers.mkdir()
    names = ("LD_LIBRARY_PATH", "SIM_GPU_DIR", "CKPT_STATE_DIR")
    variables = " ".join(f"{name}={rig.env[name]}" for name in names)
    (helpers / "criu").write_text(f'#!/bin/sh\n{variables} exec {HELPERS}/criu "$@"\n')
    (helpers / "criu").chmod(0o700)
    # Not under the rig's root, whose name is too long for podman 4.
    state = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-test-")), "podman")
    podman = Podman(state, rig.environment(None, None))
    rig.callback(podman.end)
    podman.load(image / "image.tar")
    gpu = [f"--volume={rig.gpu}:{rig.gpu}", f"--volume={BUILD}/sim/libcuda.so.1:{DRIVER}:ro"]
    options = ["--detach", "--name=one", "--network=none", f"--env=SIM_GPU_DIR={rig.gpu}", *gpu]
    podman("run", *options, IMAGE, "sh", "-c", WRITER)
    wait_until(lambda: "ready on the GPU" in podman("logs", "one"), "the job", interval=0.1)
    archive = rig.path("checkpoint.tar")
    export = ["--print-stats", "--compress=none", "--export", archive]
    printed = json.loads(podman("container", "checkpoint", *export, "one", criu=helpers))
    assert printed["container_statistics"][0]["criu_statistics"]["frozen_time"] > 0
    with tarfile.open(archive) as files:
        assert "checkpoint/manifest.json" in files.getnames()
    podman("rm", "one")
    podman("container", "restore", "--print-stats", "--import", archive, "--name=two", criu=helpers)
    podman("kill", "--signal=USR1", "two")
    wait_until(lambda: "check passed" in podman("logs", "two"), "a check", interval=0.1)
    assert podman("exec", "two", "cat", "/dev/shm/state", "/tmp/log") == "shared\n"
