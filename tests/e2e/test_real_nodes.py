"""Pods on nodes as clusters have them: other runtimes, systemd's cgroups, and several GPUs."""

import json
import os
import shlex
import stat
import subprocess
from pathlib import Path

import pytest

from cgroups import Unit
from containers import RUNC, engine
from harness import SUPPORT, remove_cgroup, wait_until
from rig import BUILD, REAL_GPU, need
from test_containers import Container
from test_pods import cgroups_called, warm
from test_schedulers import SYSTEMD

pytestmark = pytest.mark.skipif(REAL_GPU, reason="mocks the driver's mounts")

# As the real one: it changes the spec at `create` alone, and then becomes runc.
NVIDIA_RUNTIME = """#!/bin/bash
if [[ " $* " == *" create "* ]]; then
  jq '.process.env += ["NVIDIA_CTK_LIBCUDA_DIR=/lib"] | .mounts += [MOUNT]' config.json >new.json
  mv new.json config.json
fi
exec runc "$@"
"""
# As nvidia-cdi-hook's disable-device-node-modification. This host lacks /proc/driver/nvidia.
CDI_HOOK = """
cd "$(jq -r .bundle)/rootfs"
mount -t tmpfs tmpfs proc/driver && mkdir proc/driver/nvidia && touch proc/driver/nvidia/params
mkdir -p run/nvidia-ctk-hook1 && mount -t tmpfs -o size=21 tmpfs run/nvidia-ctk-hook1
echo "ModifyDeviceFiles: 0" >run/nvidia-ctk-hook1/nvct-params
mount --bind run/nvidia-ctk-hook1/nvct-params proc/driver/nvidia/params
ln -s libcuda.so.1 lib/x86_64-linux-gnu/libcuda.so
"""
# crun reaches systemd only over the bus.
UNITS = {
    "default.target": "[Unit]\nWants=dbus.socket dbus.service\n",
    "dbus.socket": "[Unit]\nDefaultDependencies=no\n[Socket]\nListenStream=/run/bus\n",
    "dbus.service": "[Unit]\nDefaultDependencies=no\nAfter=dbus.socket\n[Service]\n"
    "ExecStart=/usr/bin/dbus-daemon --session --address=systemd: --nofork\n",
}


def test_nvidias_runtime_gives_the_gpu_to_a_copy_too(rig, image):
    def pod(name):
        container = Container(rig, image, name)
        driver = container.spec["mounts"].pop()
        script.write_text(NVIDIA_RUNTIME.replace("MOUNT", json.dumps(driver)))
        script.chmod(0o700)
        return container

    script = rig.path("nvidia-container-runtime")
    rig.path("gpu-runtime").write_text(f"{script}\n")
    original = pod("one").start_as_pod()
    wait_until(lambda: "ready on the GPU" in original.log.read_text(), "the job")
    rig.ckpt("save", "--pid", original.pid, "--to", rig.path("team/warm"))
    pod("two").start_from("warm").check()
    cold = pod("three")
    cold.spec["annotations"]["ckpt/on-failure"] = "cold-start"
    cold.start_from("missing")
    wait_until(lambda: "ready on the GPU" in cold.log.read_text(), "a cold start")


@pytest.fixture
def driver(rig):
    """The GPU Operator's root of the driver. No container may open its /dev/nvidia-uvm unasked."""
    root = Path("/run/nvidia/driver")
    root.mkdir(parents=True)
    rig.callback(os.removedirs, root)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", root], check=True)
    rig.callback(subprocess.run, ["umount", "--lazy", root], check=True)
    for directory in (
        "dev",
        "usr/bin",
        "usr/lib",
        "lib/firmware/nvidia",
        "run/nvidia-persistenced",
    ):
        (root / directory).mkdir(parents=True)
    for file in (
        "usr/bin/nvidia-smi",
        "usr/lib/libnvidia-ml.so.580",
        "lib/firmware/nvidia/gsp.bin",
    ):
        (root / file).write_text("old")
    os.mknod(root / "run/nvidia-persistenced/socket", stat.S_IFSOCK)
    for name, number in {"ctl": (1, 3), "0": (1, 5), "1": (1, 7), "-uvm": (10, 229)}.items():
        os.mknod(root / f"dev/nvidia{name}", stat.S_IFCHR | 0o666, os.makedev(*number))
    return root


def test_nvidias_older_hook_gives_a_copy_its_own_gpu_and_this_hosts_driver(rig, image, driver):
    def pod(name, gpu):
        container = Container(rig, image, name)
        container.spec["linux"]["devices"].clear()
        container.spec["process"]["env"].append(f"NVIDIA_VISIBLE_DEVICES={gpu}")
        container.spec["annotations"]["ckpt/values"] += ",NVIDIA_VISIBLE_DEVICES"
        hook = str(SUPPORT / "nvidia-container-runtime-hook.sh")
        entry = {"path": hook, "args": [hook, str(driver)], "env": ["PATH=/usr/bin"]}
        container.spec["hooks"] = {"prestart": [entry]}
        return container

    rig.set("count", 2)
    rig.set("seen", 1)
    original = pod("one", 0).start_as_pod()
    wait_until(lambda: "ready on the GPU" in original.log.read_text(), "the job")
    rig.ckpt("save", "--pid", original.pid, "--to", rig.path("team/warm"))
    (driver / "usr/lib/libnvidia-ml.so.580").unlink()
    (driver / "usr/lib/libnvidia-ml.so.580").write_text("new")
    copy = pod("two", 1).start_from("warm")
    copy.check()
    nodes = copy.output_of(": </dev/nvidia-uvm && cd /dev && stat -c '%n=%t:%T' nvidia*")
    assert set(nodes.split()) == {"nvidia-uvm=a:e5", "nvidia1=1:7", "nvidiactl=1:3"}
    files = copy.output_of("cat /usr/lib/libnvidia-ml.so /proc/driver/nvidia/params")
    assert files == "newModifyDeviceFiles: 0\n"
    rig.ckpt("save", "--pid", copy.pid, "--to", rig.path("again"), "--stop")


def test_what_the_hooks_of_cdi_have_done_comes_back_without_them(rig, image):
    """A runtime does not run this kind at a restore."""
    original, copy = (Container(rig, image, name) for name in ("one", "two"))
    for container in (original, copy):
        entry = {"path": "/bin/sh", "args": ["sh", "-ec", CDI_HOOK], "env": ["PATH=/usr/bin"]}
        container.spec["hooks"] = {"createContainer": [entry]}
    rig.ckpt("save", "--pid", original.start().pid, "--to", rig.path("team/warm"))
    question = "test -f /lib/x86_64-linux-gnu/libcuda.so && cat /proc/driver/nvidia/params"
    assert copy.start_from("warm").output_of(question) == "ModifyDeviceFiles: 0\n"


def test_a_pod_needs_a_place_only_for_the_gpus_that_it_can_open(rig, image):
    def with_two(name):
        container = Container(rig, image, name)
        (node,) = container.spec["linux"]["devices"]
        container.spec["linux"]["devices"].append(node | {"path": "/dev/nvidia1"})
        return container

    rig.set("count", 8)
    rig.set("seen", 2)
    warm(rig, with_two("one")).delete()
    rig.set("count", 2)
    rig.set("first-uuid", 50)
    with_two("two").start_from("warm").check()


def test_gpus_that_could_reach_each_other_move_only_to_such_gpus(rig):
    rig.set("count", 4)
    rig.set("peer-group", 2)
    job = rig.python("on_gpus", 0, 1, ready=2)
    rig.ckpt("suspend", "--pid", job.pid)
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "1,2", code=3).says("GPU 1 cannot reach")
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "2,3")
    rig.stop(job)
    rig.set("peer-group", 1)
    rig.restore(code=3).says("GPU 2 cannot reach the memory of GPU 3")
    assert rig.restore("--allow", "no-peer-access").ids == ["no-peer-access"]
    job.check()


def test_the_driver_is_found_under_the_gpu_operators_root(rig):
    job = rig.job()
    setup = f"""
        mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /dev && mknod /dev/null c 1 3
        mkdir -p /run/nvidia/driver/{{dev,usr}} && mknod /run/nvidia/driver/dev/nvidiactl c 1 5
        ln -s {BUILD}/sim /run/nvidia/driver/usr/lib64
        env -u LD_LIBRARY_PATH {BUILD}/bin/ckpt status --pid {job.pid} --json
        test -c /dev/nvidiactl
    """
    command = ["unshare", "--mount", "bash", "-ec", setup]
    status = json.loads(subprocess.check_output(command, env=rig.environment(None, None)))
    assert status["processes"][0]["gpu_bytes"] > 0


def prefix_for_own_cgroups(rig, unit):
    """In version 1 too, or CRIU would save those of all other tests, as lying below the job's."""
    older = cgroups_called(unit.directory.name, Path("/proc/self/cgroup").read_text())
    groups = [group for group in older.values() if (group.parent / "tasks").exists()]
    for group in groups:
        group.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (group / name).exists():
                (group / name).write_text((group.parent / name).read_text())
        rig.callback(remove_cgroup, group)
    (unit.directory / "engine").mkdir()
    joins = [f"echo $$ >{group}/cgroup.procs" for group in (*groups, unit.directory / "engine")]
    return ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "-"]


@pytest.mark.parametrize("runtime", [RUNC, engine("crun")], ids=["runc", "crun"])
def test_a_copy_keeps_its_scope_and_its_device_filter_under_systemd(rig, image, runtime):
    """On cgroups of version 2, with a manager of its own, which changes no setting of the host."""
    need(SYSTEMD)
    need(runtime)
    original, copy = (Container(rig, image, name) for name in ("one", "two"))
    rig.path("units").mkdir()
    for name, text in UNITS.items():
        rig.path(f"units/{name}").write_text(text)
    places = ("UNIT", "GENERATOR", "ENVIRONMENT_GENERATOR")
    variables = " ".join(f"SYSTEMD_{place}_PATH={rig.path('units')}" for place in places)
    setup = f"""
        mount -t cgroup2 none /sys/fs/cgroup && mount -t tmpfs tmpfs /run
        mkdir -p /run/systemd/system && echo $$ ready
        XDG_RUNTIME_DIR=/run {variables} exec {SYSTEMD} --user
    """
    unit = Unit(rig, 2)
    manager = rig.start([*unit.prefix, "unshare", "--mount", "--cgroup", "sh", "-ec", setup])
    rig.callback(manager.end)
    enter = prefix_for_own_cgroups(rig, unit)
    enter += ["nsenter", "--mount", "--cgroup", f"--target={manager.pid}"]
    enter += ["env", "XDG_RUNTIME_DIR=/run", "DBUS_SYSTEM_BUS_ADDRESS=unix:path=/run/bus"]
    ask = [*enter, "busctl", "--user", "status", "org.freedesktop.systemd1"]
    wait_until(
        lambda: subprocess.run(ask, capture_output=True, check=False).returncode == 0,
        "systemd",
        60,
        0.1,
    )
    launcher = rig.path("runtime")
    launcher.write_text(
        f'#!/bin/sh\nexec {shlex.join(enter)} env -C "$PWD" {runtime} --systemd-cgroup "$@"\n'
    )
    launcher.chmod(0o700)
    fuse = {"type": "c", "major": 10, "minor": 229}
    for container in (original, copy):
        container.runtime = launcher
        container.spec["linux"]["cgroupsPath"] = f"system.slice:pod:{container.id}"
        container.spec["linux"]["namespaces"].append({"type": "cgroup"})
        container.spec["linux"]["devices"].append(fuse | {"path": "/dev/fuse"})
        rig.callback(container.delete)
    original.spec["linux"]["resources"]["devices"].append(fuse | {"allow": True, "access": "rw"})

    rig.ckpt("save", "--pid", original.start().pid, "--to", rig.path("team/warm"), prefix=enter)
    copy.start_from("warm").check()
    scope = f"pod-{copy.id}.scope"
    assert scope in Path(f"/proc/{copy.pid}/cgroup").read_text()
    assert (
        subprocess.check_output([*enter, "systemctl", "--user", "is-active", scope]) == b"active\n"
    )
    opening = "(: </dev/fuse) 2>&1 || true"
    assert "not permitted" in copy.output_of(opening)
    assert "not permitted" not in original.output_of(opening)
    copy.runc("checkpoint", "--image-path", rig.path(), copy.id)
    copy.start("restore", "--detach", "--image-path", rig.path()).check()
