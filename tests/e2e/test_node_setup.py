"""The DaemonSet's script, on a node that has the real containerd and namespaces of its own."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from cgroups import Unit
from containers import ENGINES
from harness import descendants, wait_until
from rig import BUILD, REAL_GPU, SOURCE, need

pytestmark = pytest.mark.skipif(REAL_GPU, reason="needs containerd")

IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'
CONFIGS = {
    version: f"""version = {version}
{IMPORTS}
[plugins."{plugin}"]
max_container_log_line_size = 4242
[plugins."{plugin}".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
"""
    for version, plugin in ((2, "io.containerd.grpc.v1.cri"), (3, "io.containerd.cri.v1.runtime"))
}
DROP_IN = "etc/containerd/conf.d/ckpt.toml"
# $1 is the test's directory, whose file `veto` is a script that says whether containerd may start.
NODE = """
for path in /etc /opt /usr/local; do
  mkdir -p $1/{upper,work}$path
  mount -t overlay -o lowerdir=$path,upperdir=$1/upper$path,workdir=$1/work$path overlay $path
done
for path in /run /var/lib /var/log; do mount -t tmpfs tmpfs $path; done
rm -rf /etc/containerd /etc/ckpt
mkdir -p /etc/containerd/conf.d
cp $1/config.toml /etc/containerd
ip link set lo up
while sleep 0.2; do sh $1/veto || containerd &>>$1/containerd.log || true; done &
sleep 600
"""
POD = 'mount --rbind /dev $0/dev && mount -t proc proc $0/proc && exec chroot $0 /node.sh "$1"'
SYSTEMCTL = """#!/bin/sh
case $1 in
show) echo "MainPID=$(pidof containerd)"; cat /run/systemd/unit ;;
restart) kill $(pidof containerd) ;;
esac
"""
RANCHER_CONFIG = """version = 3
imports = ["HOME/config-v3.toml.d/*.toml"]
state = "/run/k3s/containerd"
grpc.address = "/run/k3s/containerd/containerd.sock"
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "/a/nvidia-container-runtime"
"""
RANCHER_SYSTEMCTL = """#!/bin/bash
[[ $* == *SERVICE ]] || exit 1
case $1 in
show) printf 'MainPID=%s\\nKillMode=process\\n' $(cat /run/main) ;;
restart)
  kill $(pidof containerd) 2>/dev/null
  (echo $BASHPID >/run/main; echo 0 >$(cat /run/unit)/cgroup.procs
    PATH=PROGRAMS:$PATH containerd -c HOME/config.toml; true) &>/dev/null & ;;
esac
"""


class Node:
    def __init__(self, rig, config):
        need(ENGINES / "bin/containerd")
        self.rig, self.image = rig, rig.path("image")
        for directory in ("bin", "dev", "proc", "tmp", "settings", "opt/ckpt"):
            (self.image / directory).mkdir(parents=True)
        shutil.copy("/bin/busybox", self.image / "bin")
        for name in subprocess.check_output(["busybox", "--list"], text=True).split():
            with contextlib.suppress(FileExistsError):
                (self.image / "bin" / name).symlink_to("busybox")
        shutil.copy(SOURCE / "tools/kubernetes/node.sh", self.image)
        (self.image / "settings/tenants.json").write_text('{"*": {"locations": ["/a"]}}')
        (self.image / "opt/ckpt/libexec").symlink_to(BUILD / "libexec")
        (self.image / "opt/ckpt/digest").write_text("0" * 16)
        rig.path("config.toml").write_text(config)
        self.veto("false")
        self.env = {"PATH": f"{ENGINES}/bin:/usr/sbin:/usr/bin:/bin"}
        unshare = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
        process = subprocess.Popen([*unshare, "bash", "-ec", NODE, "-", rig.root], env=self.env)
        self._pods = []  # they end with the node
        rig.callback(lambda: [one.wait(60) for one in (process, *self._pods)])
        rig.callback(process.kill)
        wait_until(lambda: rig.path("containerd.log").exists(), "the node")
        init = descendants(process.pid)[1]
        self.root = Path(f"/proc/{init}/root")
        self._enter = ["nsenter", "-m", "-n", "-p", "-t", str(init)]
        wait_until(self.works, "containerd", 60, 0.2)

    def veto(self, script):
        self.rig.path("veto").write_text(script)

    def run(self, *command):
        command = [*self._enter, *command]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=60, check=False
        ).stdout

    def works(self):
        plugins = self.run("ctr", "--connect-timeout=1s", "plugins", "list").splitlines()
        return ["io.containerd.grpc.v1", "cri", "-", "ok"] in map(str.split, plugins)

    def containerd(self):
        return self.run("pidof", "containerd")

    def settings(self):
        return self.run("containerd", "config", "dump")

    def pod(self, verb, seconds=60):
        """Returns whether the pod has become ready, and its log."""
        done, log = self.image / "tmp/done", self.rig.new_log()
        done.unlink(missing_ok=True)
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self._enter, "unshare", "-m", "sh", "-c", POD, self.image, verb],
                env=self.env | {"CKPT_CONTAINERD_SECONDS": str(seconds)},
                stdout=output,
                stderr=output,
            )
        self._pods.append(process)
        wait_until(
            lambda: done.exists() or process.poll() or "to try again" in log.read_text(),
            "the pod",
            150,
            0.1,
        )
        return done.exists(), log.read_text()

    def assert_refuses(self, verb, phrase):
        before = self.containerd(), self.settings()
        is_ready, log = self.pod(verb)
        assert not is_ready and phrase in log, log
        assert (self.containerd(), self.settings()) == before


@pytest.mark.parametrize("version", CONFIGS)
def test_the_runtime_is_all_that_containerd_gains_and_loses(rig, version):
    node = Node(rig, CONFIGS[version])
    before, first = node.settings(), node.containerd()
    assert "4242" in before
    if version == 2:  # as the first release left such a node
        (node.root / DROP_IN).write_text("version = 3\n")
    assert node.pod("install") == (True, "")
    is_back, after = node.works(), node.settings()
    assert set(before.splitlines()) < set(after.splitlines())
    assert is_back and node.containerd() != first
    assert after.count("SystemdCgroup = true") == 2 and "ckpt-runtime" in after

    second = node.containerd()
    assert node.pod("install") == (True, "") and node.containerd() == second
    assert node.pod("remove") == (True, "")
    assert node.works() and node.settings() == before


@pytest.mark.parametrize(("name", "program"), [("k3s", "k3s"), ("rke2", "containerd")])
def test_k3s_and_rke2_are_restarted_as_a_whole_and_keep_nvidias_runtime(rig, name, program):
    """Stand-ins, which run containerd as their child. k3s is one `program` under many names."""
    node = Node(rig, CONFIGS[3])
    node.veto("true")
    node.run("sh", "-c", "kill $(pidof containerd)")
    wait_until(lambda: not node.containerd(), "the end of containerd")
    home, service = f"/var/lib/rancher/{name}/agent/etc/containerd", f"{name}-agent"
    programs = f"/var/lib/rancher/{name}/data/v1/bin"
    for directory in (home, programs, "/run/k3s/containerd", "/run/systemd/system"):
        (node.root / directory[1:]).mkdir(parents=True)
    (node.root / home[1:] / "config.toml").write_text(RANCHER_CONFIG.replace("HOME", home))
    shutil.copy(ENGINES / "bin/containerd", node.root / programs[1:] / program)
    if name == "k3s":
        (node.root / programs[1:] / "containerd").symlink_to(program)
    else:
        shutil.copy(ENGINES / "bin/ctr", node.root / programs[1:])
    systemctl = RANCHER_SYSTEMCTL.replace("HOME", home).replace("SERVICE", service)
    (node.root / "usr/local/bin/systemctl").write_text(systemctl.replace("PROGRAMS", programs))
    (node.root / "usr/local/bin/systemctl").chmod(0o755)
    unit = Unit(rig, 2).directory / f"{service}.service"
    unit.mkdir()
    rig.callback(node.run, "sh", "-c", "kill $(pidof containerd)")
    (node.root / "run/unit").write_text(str(unit))
    node.run("/usr/local/bin/systemctl", "restart", "--no-block", service)
    wait_until(lambda: (node.root / "run/k3s/containerd/containerd.sock").exists(), name)

    first, drop_in = node.containerd(), node.root / home[1:] / "config-v3.toml.d/ckpt.toml"
    assert node.pod("install") == (True, "")
    assert drop_in.exists() and node.containerd() != first
    assert (node.root / "etc/ckpt/gpu-runtime").read_text() == "/a/nvidia-container-runtime\n"
    assert node.pod("remove") == (True, "") and not drop_in.exists()


def test_what_would_harm_a_node_is_refused_before_any_restart(rig):
    node = Node(rig, CONFIGS[3])
    tenants = node.image / "settings/tenants.json"
    tenants.write_text('{"*": {"locations": ["/a"]},}')
    node.assert_refuses("install", "trailing comma")
    tenants.write_text(json.dumps({"team": {"env": {"CKPT_ENCRYPT_KEY": "/etc/ckpt/team.key"}}}))
    node.assert_refuses("install", "team.key")
    rig.ckpt("keygen", node.image / "settings/team.key")

    config = node.root / "etc/containerd/config.toml"
    config.write_text(CONFIGS[3].replace(IMPORTS, "# " + IMPORTS))
    node.assert_refuses("install", "Add imports")
    config.write_text(CONFIGS[3] + "[half an edit")
    node.assert_refuses("install", "cannot read its settings")
    config.write_text(CONFIGS[3])
    assert "ckpt" not in node.run("ls", "/opt", "/etc", "/etc/containerd/conf.d", "/run")

    (node.root / "run/systemd/system").mkdir(parents=True)
    (node.root / "usr/local/bin/systemctl").write_text(SYSTEMCTL)
    (node.root / "usr/local/bin/systemctl").chmod(0o755)
    (node.root / "run/systemd/unit").write_text("KillMode=control-group\n")
    node.assert_refuses("install", "KillMode=process")
    (node.root / "run/systemd/unit").write_text("KillMode=process\n")
    assert node.pod("install") == (True, "")

    usual = '[plugins."io.containerd.cri.v1.runtime".containerd]\ndefault_runtime_name = "ckpt"\n'
    config.write_text(CONFIGS[3] + usual)
    node.assert_refuses("remove", "use the runtime ckpt")


@pytest.mark.parametrize("verb", ["install", "remove"])
def test_a_containerd_that_does_not_come_back_gets_its_former_settings(rig, verb):
    node = Node(rig, CONFIGS[3])
    if verb == "remove":
        assert node.pod("install") == (True, "")
    before = node.settings()
    # The install also meets a node on which nothing starts containerd again.
    node.veto("true" if verb == "install" else f"test ! -e /{DROP_IN}")
    is_ready, log = node.pod(verb, seconds=15)
    assert not is_ready and "former settings again" in log, log
    assert node.works() and node.settings() == before
    assert verb == "install" or (node.root / "opt/ckpt-node").is_symlink()
