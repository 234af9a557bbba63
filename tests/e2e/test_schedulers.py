"""The recipes for systemd and Slurm, as the manual has them, under the real programs.

Each of those runs in namespaces of its own.
"""

import re
import subprocess
import time
from pathlib import Path

import pytest

from cgroups import Unit
from harness import SOURCE, SUPPORT, Job, descendants, script, wait_until
from rig import BUILD, CKPT, need

SYSTEMD = Path("/lib/systemd/systemd")
SLURM = SOURCE / ".deps/slurm/usr"
SLURM_LIBRARIES = SLURM / "lib/x86_64-linux-gnu"
SLURM_SETTINGS = """
ClusterName=test
SlurmctldHost=node0({head})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
StateSaveLocation={root}/slurm-state
# Each host has its own /run, and the path of a socket in the spool must be short.
SlurmdSpoolDir=/run/slurmd
PluginDir={libraries}/slurm-wlm
MpiDefault=none
SelectType=select/linear
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
RequeueExit=75
NodeName=node[0-{last}] NodeAddr={addresses} CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=off
"""


def recipe(rig, heading, page="supervisor.md"):
    """With this test's program, series and job."""
    section = (SOURCE / "docs" / page).read_text().partition(f"## {heading}\n")[2]
    text = re.search(r"```\w+\n(.*?)```", section, re.S)[1]
    text = text.replace("python train.py", " ".join(script("supervised_job", "files", "daemon")))
    return re.sub("/nvme|/shared|/data/run1", str(rig.root), text).replace(
        "ckpt run", f"{CKPT} run"
    )


class Host:
    """Its commands run in the network of `node`, or else in one with only loopback."""

    def __init__(self, rig, prefix=(), setup="true", node=None, **variables):
        self._rig, self._env = rig, rig.environment(variables, None)
        idle = f"{setup} && echo $$ ready && while sleep 600; do :; done"
        command = [*prefix, "unshare", "--cgroup", SUPPORT / "isolate.sh", "sh", "-c", idle]
        keeper = Job(command, rig.new_log(), env=self._env)
        rig.callback(keeper.end)
        wait_until(lambda: keeper.lines("ready"), "the namespaces")
        self._enter = [
            *prefix,
            "nsenter",
            "--all",
            *(node.prefix[1:] if node else ()),
            f"--wd={rig.root}",
            "-t",
            descendants(keeper.pid)[1],
        ]

    def start(self, *command):
        self._rig.start([*self._enter, *command], ready=0, env=self._env)

    def run(self, *command, check=True):
        words = list(map(str, [*self._enter, *command]))
        options = {"env": self._env, "stdout": subprocess.PIPE, "text": True, "timeout": 120}
        return subprocess.run(words, check=check, **options).stdout.strip()


def steps(rig):
    file = rig.path("out/steps")
    return list(map(int, file.read_text().split())) if file.exists() else []


def go_on(rig, seconds=60):
    wanted = len(steps(rig)) + 10
    wait_until(lambda: len(steps(rig)) >= wanted, "steps", seconds, 0.05)


def assert_finished(rig, series, log, restores):
    assert steps(rig) == list(range(1, len(steps(rig)) + 1))
    assert rig.ckpt("list", series)["series"][0]["state"] == "finished"
    said = log.read_text()
    assert (said.count("from nothing"), said.count("Continued the job")) == (1, restores), said


def test_a_unit_outlasts_a_stop_a_restart_and_a_crash(rig):
    need(SYSTEMD)
    units, log = rig.path("units"), rig.new_log()
    units.mkdir()
    for target in ("default", "basic", "network-online"):
        (units / f"{target}.target").write_text("[Unit]\n")
    # A manager of its own, unlike the system's, changes no setting of the host.
    more = f"[Service]\nStandardOutput=append:{log}\nRestartSec=100ms\n"
    (units / "train.service").write_text(recipe(rig, "Under systemd") + more)
    setup = "mount -t cgroup2 none /sys/fs/cgroup && mkdir -p /run/systemd/system /run/manager"
    host = Host(
        rig,
        Unit(rig, 2).prefix,
        setup,
        XDG_RUNTIME_DIR="/run/manager",
        SYSTEMD_UNIT_PATH=units,
        SYSTEMD_GENERATOR_PATH=units,
        SYSTEMD_ENVIRONMENT_GENERATOR_PATH=units,
    )
    host.start(SYSTEMD, "--user")

    def systemctl(*words, check=True):
        return host.run("systemctl", "--user", *words, check=check)

    def show(name):
        return systemctl("show", "train", "--value", "--property", name, check=False)

    wait_until(lambda: show("LoadState") == "loaded", "systemd", interval=0.1)
    systemctl("start", "train")
    go_on(rig)
    systemctl("stop", "train")
    assert show("Result") == "success"
    for command in (["start"], ["restart"], ["kill", "--signal=KILL"]):
        systemctl(*command, "train")
        restores = ["start", "restart", "kill"].index(command[0]) + 1
        wait_until(lambda n=restores: log.read_text().count("Continued the job") == n, "a restore")
        go_on(rig)
    rig.path("exit").touch()
    wait_until(lambda: show("ActiveState") == "inactive", "the job's end", interval=0.1)
    assert_finished(rig, rig.path("run1"), log, 3)


class Slurm:
    """A cluster with a host for each of `nodes`, or with one that has only loopback."""

    def __init__(self, rig, nodes=(None,), **variables):
        need(SLURM / "sbin/slurmctld-wlm")
        self.log = rig.path("job-slurm.log")
        addresses = [node.address if node else "127.0.0.1" for node in nodes]
        settings = SLURM_SETTINGS.format(
            root=rig.root,
            libraries=SLURM_LIBRARIES,
            head=addresses[0],
            last=len(nodes) - 1,
            addresses=",".join(addresses),
        )
        rig.path("slurm.conf").write_text(settings)
        rig.path("slurm-state").mkdir()
        variables |= {
            "SLURM_CONF": rig.path("slurm.conf"),
            "PATH": f"{rig.root}/bin:{SLURM}/bin:{SLURM}/sbin:{rig.env['PATH']}",
            "LD_LIBRARY_PATH": f"{SLURM_LIBRARIES}:{SLURM_LIBRARIES}/slurm-wlm:{BUILD}/sim",
        }
        for number, node in enumerate(nodes):
            # Slurm resolves no address on a host that has only 127.0.0.1.
            setup = f"hostname node{number} && ip address add 127.0.0.2/8 dev lo"
            host = Host(rig, setup=setup, node=node, CKPT_STATE_DIR="/run/state", **variables)
            if number == 0:
                host.start("slurmctld-wlm", "-D")
                self.run = host.run
            host.start("slurmd-wlm", "-D", "-d", SLURM / "sbin/slurmstepd-wlm")
        wait_until(lambda: self.run("sinfo", "-ho%t", check=False) == "idle", "Slurm", 60, 0.2)
        self._rig, self._nodes = rig, len(nodes)

    def said(self, phrase):
        """How often each node has."""
        return self.log.read_text().count(phrase) / self._nodes if self.log.exists() else 0

    def await_state(self, state):
        def has_it():
            return f"JobState={state}" in self.run("scontrol", "show", "job=1")

        wait_until(has_it, state, 120, 0.2)

    def interrupt_twice(self, batch_script, go_on):
        """Submits the script, pre-empts it, and then has it reach its time limit."""
        self._rig.path("train.sh").write_text(batch_script)
        self.run("sbatch", "--time=60", f"--output={self.log}", "train.sh")
        go_on()
        self.run("sbatch", "--partition=high", "--wrap", "true")
        self._run_again(1)
        go_on()
        self.run("scontrol", "update", "job=1", "TimeLimit=2")
        self._run_again(2)
        go_on()

    def _run_again(self, notices):
        wait_until(lambda: self.said("has its last snapshot") == notices, "the notice", 120)
        # slurmd drops a job that comes again within the second in which it has ended.
        self.await_state("PENDING")
        time.sleep(3)

        # Slurm would have it wait for two minutes.
        def hurry():
            self.run("scontrol", "update", "job=1", "StartTime=now", "TimeLimit=60", check=False)
            return self.said("Continued the job") == notices

        wait_until(hurry, "the requeue", 180, 1)


@pytest.mark.long
def test_a_batch_job_outlasts_preemption_and_its_time_limit(rig):
    slurm = Slurm(rig)
    slurm.interrupt_twice(recipe(rig, "Under Slurm"), lambda: go_on(rig))
    rig.path("exit").touch()
    slurm.await_state("COMPLETED")
    assert_finished(rig, rig.path("job-1"), slurm.log, 2)


@pytest.mark.long
def test_a_batch_job_of_four_nodes_outlasts_them_too(rig, switch):
    nodes = [switch.add_node() for _ in range(4)]
    for node in nodes:
        node.run("ip route add default dev link0")
    rig.path("bin").mkdir()
    rig.path("bin/torchrun").write_text(
        f"#!/bin/sh\nexec {' '.join(script('mesh_job'))} $SLURM_NODEID\n"
    )
    rig.path("bin/torchrun").chmod(0o700)
    slurm = Slurm(rig, nodes, MESH=" ".join(node.address for node in nodes))

    def stream_on():
        wanted = slurm.said(" step ") + 10
        wait_until(lambda: slurm.said(" step ") >= wanted, "steps", 120, 0.05)

    slurm.interrupt_twice(recipe(rig, "Under Slurm", "nodes.md"), stream_on)
    rig.path("rest").touch()
    wait_until(lambda: slurm.said(" rests") == 1, "the nodes to rest")
    for rank in range(len(nodes)):
        rig.path("status").write_text("0")
        rig.path("status").rename(rig.path(f"exit-{rank}"))
    slurm.await_state("COMPLETED")
    assert (slurm.said(" ready "), slurm.said("Continued the job")) == (1, 2)
    assert rig.ckpt("list", rig.path("job-1"))["series"][0]["state"] == "finished"
