"""ckpt under the name of NVIDIA's utility."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import Job, criu_of, process_state
from rig import BUILD

pytestmark = pytest.mark.job_size("small")

ALIAS = BUILD / "libexec/ckpt/bin/cuda-checkpoint"


def alias(rig, job, *words, code=0, prefix=()):
    command = [str(word) for word in (*prefix, ALIAS, *words, "--pid", job.pid)]
    result = subprocess.run(
        command, env=rig.env, capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == code, result.stderr
    assert bool(result.stderr) == (code != 0)
    return result.stdout or result.stderr


def has_agent(job):
    return "ckpt-agent-" in Path(f"/proc/{job.pid}/maps").read_text()


def test_each_action_leads_to_nvidias_state_word(rig):
    job = rig.job()
    assert Path(f"/proc/{job.pid}/task", alias(rig, job, "--get-restore-tid").strip()).exists()
    steps = {
        "lock": "locked",
        "checkpoint": "checkpointed",
        "restore": "locked",
        "unlock": "running",
    }
    for action, state in steps.items():
        assert alias(rig, job, "--action", action, *["-t", 5000] * (action == "lock")) == ""
        assert alias(rig, job, "--get-state") == f"{state}\n"
        assert state in alias(rig, job, "--action", action, code=1)
    for state in ("checkpointed", "running"):
        alias(rig, job, "--toggle")
        assert alias(rig, job, "--get-state") == f"{state}\n"
    assert has_agent(job)
    rig.assert_unharmed(job)


def test_it_can_end_a_suspend_process_by_process(rig):
    job = rig.job(children=2)
    rig.ckpt("suspend", "--pid", job.pid)
    for pid, state in zip(job.pids[1:], ("suspended", "running"), strict=True):
        alias(rig, Job(pid, job.log), "--toggle")
        assert rig.ckpt("status", "--pid", job.pid)["state"] == state
    rig.assert_unharmed(job)


def test_wrong_use_and_a_process_without_cuda_exit_1(rig):
    job = rig.job(gpu=0)
    for words in (
        ["--get-state"],
        ["--get-restore-tid"],
        [],
        ["--toggle", "--get-state"],
        ["--action", "nap"],
    ):
        alias(rig, job, *words, code=1)
    # How CRIU's plugin tells a usable release.
    assert "--action" in alias(rig, job, "-h")


@pytest.mark.parametrize("tracked", [False, True])
def test_plain_criu_can_dump_and_restore_in_between(rig, tracked):
    job = rig.job(tracked)
    alias(rig, job, "--toggle")
    rig.path("images").mkdir()
    criu = [criu_of(BUILD), "-D", rig.path("images"), "--libdir", rig.gpu]
    subprocess.run([*criu, "dump", "--tree", str(job.pid), "--ghost-limit", "1G"], check=True)
    job.reap()
    assert process_state(job.pid) == ""
    subprocess.run([*criu, "restore", "--restore-detached"], check=True)
    alias(rig, job, "--toggle")
    rig.assert_unharmed(job)


TRACER = """
import ctypes, os, sys, time
seize = 0x4206
for thread in os.listdir(f"/proc/{sys.argv[1]}/task"):
    assert ctypes.CDLL(None).ptrace(seize, int(thread), 0, 0) == 0
print(os.getpid(), "ready", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("traced_for", [{"checkpoint", "restore"}, {"restore"}])
def test_a_traced_process_takes_the_drivers_own_path(rig, traced_for):
    job = rig.job()
    alias(rig, job, "--action", "lock")
    for action in ("checkpoint", "restore"):
        tracer = action in traced_for and rig.start([sys.executable, "-c", TRACER, job.pid])
        alias(rig, job, "--action", action)
        if tracer:
            tracer.end()
    alias(rig, job, "--action", "unlock")
    assert has_agent(job) == ("checkpoint" not in traced_for)
    job.check()


@pytest.mark.simulated
def test_the_timeout_a_full_gpu_and_the_device_map(rig):
    rig.set("count", 2)
    job = rig.job()
    rig.set("busy")
    alias(rig, job, "--action", "lock", "--timeout", 50, code=1)
    (rig.gpu / "busy").unlink()
    alias(rig, job, "--toggle")
    for gpu in ("occupied", "occupied-1"):
        rig.set(gpu, 1 << 40)
    assert "GPU memory free" in alias(rig, job, "--toggle", code=1)
    rig.set("occupied-1", 0)
    one, two = (f"GPU-00000000-0000-0000-0000-00000000000{n}" for n in (1, 2))
    alias(rig, job, "--action", "restore", "-d", f"{one}={two}", code=1)
    alias(rig, job, "--action", "restore", "--device-map", f"{one}={two},{two}={one}")
    alias(rig, job, "--action", "unlock")
    rig.assert_unharmed(job)


def for_all(rig, pids, *words, code=0):
    others = [word for pid in pids[:-1] for word in ("--pid", pid)]
    return alias(rig, Job(pids[-1], None), *words, *others, code=code).split()


def test_one_call_takes_several_processes(rig):
    job = rig.job(children=2)
    pids = job.pids[1:]
    for action in ("lock", "checkpoint"):
        for_all(rig, pids, "--action", action)
    for_all(rig, pids[:1], "--toggle")
    assert for_all(rig, pids, "--get-state") == ["running", "checkpointed"]
    for_all(rig, pids, "--action", "restore", code=1)
    for_all(rig, pids[1:] * 2, "--action", "unlock")
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_a_tracked_process_leaves_through_its_tracker(rig):
    job = rig.job(tracked=True)
    alias(rig, job, "--toggle")
    assert rig.ckpt("recover", "--pid", job.pid)["engine"] == "device"
    alias(rig, job, "--toggle")
    assert not rig.gpus_in_use()
    rig.set("occupied", 1 << 40)
    assert "GPU memory free" in alias(rig, job, "--toggle", code=1)
    rig.set("occupied", 0)
    for action, state in {"restore": "locked", "unlock": "running", "lock": "locked"}.items():
        alias(rig, job, "--action", action)
        assert alias(rig, job, "--get-state") == f"{state}\n"
    rig.set("fail-Checkpoint", 999)
    alias(rig, job, "--action", "checkpoint", code=1)
    alias(rig, job, "--action", "unlock")
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_a_lone_tracked_process_stays_locked_until_it_is_unlocked(rig):
    """It could otherwise start a collective with a rank on another node, which is locked too."""
    job = rig.job(tracked=True)
    for action in ("lock", "checkpoint"):
        alias(rig, job, "--action", action)
    assert "Unlock" not in rig.driver_calls()
    for action in ("restore", "unlock"):
        alias(rig, job, "--action", action)
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_ranks_that_share_memory_may_be_taken_one_by_one_or_at_once(rig):
    job = rig.ranks(3, "descriptor", "ipc", "collectives")
    ranks = job.pids[-3:]
    for old, new in (("running", "checkpointed"), ("checkpointed", "running")):
        for done, pid in enumerate(ranks, 1):
            for_all(rig, [pid], "--toggle")
            assert for_all(rig, ranks, "--get-state") == [new] * done + [old] * (3 - done)
            assert bool(rig.gpus_in_use()) == (new == "running")
    job.check()
    for words in (["--action", "lock"], ["--action", "checkpoint"], ["--toggle"]):
        for_all(rig, ranks, *words)
    job.check()
    for pid in ranks:
        for_all(rig, [pid], "--action", "lock")
        for_all(rig, [pid], "--action", "checkpoint")
    for action in ("restore", "unlock"):
        for_all(rig, ranks, "--action", action)
    rig.assert_unharmed(job)
