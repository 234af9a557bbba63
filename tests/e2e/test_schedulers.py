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
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
StateSaveLocation={root}/slurm-state
SlurmdSpoolDir={root}/slurm-spool
PluginDir={libraries}/slurm-wlm
MpiDefault=none
SelectType=select/linear
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
RequeueExit=75
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=off
"""


def recipe(rig, heading):
    """With this test's program, series and job."""
    section = (SOURCE / "docs/supervisor.md").read_text().partition(f"## {heading}\n")[2]
    text = re.search(r"```\w+\n(.*?)```", section, re.S)[1]
    text = text.replace("python train.py", " ".join(script("supervised_job", "files", "daemon")))
    return re.sub("/nvme|/shared|/data/run1", str(rig.root), text).replace(
        "ckpt run", f"{CKPT} run"
    )


class Host:
    def __init__(self, rig, prefix=(), setup="true", **variables):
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


@pytest.mark.long
def test_a_batch_job_outlasts_preemption_and_its_time_limit(rig):
    need(SLURM / "sbin/slurmctld-wlm")
    rig.path("slurm.conf").write_text(
        SLURM_SETTINGS.format(root=rig.root, libraries=SLURM_LIBRARIES)
    )
    rig.path("train.sh").write_text(recipe(rig, "Under Slurm"))
    for name in ("slurm-state", "slurm-spool"):
        rig.path(name).mkdir()
    log = rig.path("job-slurm.log")
    host = Host(
        rig,
        # Slurm resolves no address on a host that has only 127.0.0.1.
        setup="ip address add 127.0.0.2/8 dev lo",
        SLURM_CONF=rig.path("slurm.conf"),
        PATH=f"{SLURM}/bin:{SLURM}/sbin:{rig.env['PATH']}",
        LD_LIBRARY_PATH=f"{SLURM_LIBRARIES}:{SLURM_LIBRARIES}/slurm-wlm:{BUILD}/sim",
    )
    host.start("slurmctld-wlm", "-D")
    host.start("slurmd-wlm", "-D", "-d", SLURM / "sbin/slurmstepd-wlm")

    def run_again(notices):
        wait_until(lambda: log.read_text().count("has its last snapshot") == notices, "it", 120)

        # slurmd drops a job that comes again within the second in which it has ended.
        wait_until(lambda: "=PENDING" in host.run("scontrol", "show", "job=1"), "it", 120, 0.2)
        time.sleep(3)

        # Slurm would have it wait for two minutes.
        def hurry():
            host.run("scontrol", "update", "job=1", "StartTime=now", "TimeLimit=60", check=False)
            return log.read_text().count("Continued the job") == notices

        wait_until(hurry, "the requeue", 180, 1)
        go_on(rig)

    wait_until(lambda: host.run("sinfo", "-ho%t", check=False) == "idle", "Slurm", 60, 0.2)
    host.run("sbatch", "--time=60", f"--output={log}", "train.sh")
    go_on(rig)
    host.run("sbatch", "--partition=high", "--wrap", "true")
    run_again(1)
    host.run("scontrol", "update", "job=1", "TimeLimit=2")
    run_again(2)
    rig.path("exit").touch()
    wait_until(lambda: "JobState=COMPLETED" in host.run("scontrol", "show", "job=1"), "it", 60, 0.2)
    assert_finished(rig, rig.path("job-1"), log, 2)
