"""Tracked jobs whose processes share GPU memory. See ranks.py for the ways in which they do."""

import os
import signal
import subprocess
import time

import pytest

from harness import wait_until
from rig import TRACK, assert_holds_no_more, holdings

WAYS = ["descriptor", "host", "ipc", "abandoned", "unopened", "in_flight", "events", "segment"]
ALL = [*WAYS, "collectives"]


@pytest.mark.parametrize("way", [*ALL, "big_ipc"])
def test_each_way_of_sharing_survives_a_stop_and_restore(rig, way):
    job = rig.ranks(2, way)
    job.check()
    assert rig.stop(job)["engine"] == "device"
    rig.restore()
    job.check()
    rig.assert_unharmed(job)


@pytest.mark.parametrize("flags", [[], ["--keep-buffer"], ["--to"]], ids=str)
def test_suspend_and_resume(rig, flags):
    job = rig.ranks(3, *ALL)
    seen = []
    for _ in range(3):
        rig.ckpt("suspend", "--pid", job.pid, *flags, *[rig.path()] * (flags == ["--to"]))
        assert not rig.gpus_in_use()
        rig.ckpt("resume", "--pid", job.pid)
        rig.assert_unharmed(job)
        seen.append(holdings(job))
    assert_holds_no_more(job, seen[1])


def test_a_clone_shares_nothing_with_the_original(rig):
    job = rig.ranks(2, *ALL)
    rig.save(job, to=rig.path("parent"))
    job.check()
    rig.save(job, "--parent", rig.path("parent"))
    clone = rig.restore_copy(job, "--clone")
    for one in (job, clone, job, clone):
        one.check()
    for command in ("suspend", "resume"):
        rig.ckpt(command, "--pid", clone.pid)
    job.end()
    clone.check()


@pytest.mark.parametrize("flags", [[], ["--precopy"]], ids=str)
def test_migrate(rig, flags):
    job = rig.ranks(2, *ALL)
    to = rig.serve("--allow-restore").url()
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", to, "--clone", *flags)
    assert not job.alive()
    rig.adopt(moved["pid"], job.log, 2).check()


@pytest.mark.parametrize("count", [2, 4])
def test_a_pause_at_any_moment_of_the_collectives(rig, count, record_property):
    job = rig.ranks(count, "collectives")
    longest = 0
    for _ in range(int(os.environ.get("CKPT_CYCLES", "15"))):
        longest = max(longest, rig.ckpt("suspend", "--pid", job.pid)["phases"]["lock"])
        rig.ckpt("resume", "--pid", job.pid)
    record_property("longest lock, seconds:", longest)
    rig.assert_unharmed(job)


@pytest.mark.parametrize("is_first_pause", [True, False], ids=["first", "later"])
def test_a_collective_that_a_rank_never_joins_times_out_and_harms_nobody(rig, is_first_pause):
    job = rig.ranks(2, "straggler")
    if not is_first_pause:
        rig.save(job, to=rig.path("first"))
    job.check()
    rig.save(job, "--lock-timeout", "1s", code=1).says("--lock-timeout")
    job.check()
    rig.save(job)
    rig.assert_unharmed(job)


def test_a_pause_waits_for_a_rank_that_is_late_for_a_collective(rig):
    job = rig.ranks(2, "straggler")
    job.check()
    with rig.spawn("save", "--pid", job.pid, "--to", rig.path()) as save:
        time.sleep(1)
        assert save.poll() is None
        job.check()
        assert save.wait(60) == 0
    rig.assert_unharmed(job)


@pytest.mark.parametrize("command", [["save"], ["save", "--stop"], ["suspend"]], ids=" ".join)
@pytest.mark.long
def test_a_kill_at_any_word_to_a_tracker_leaves_all_ranks_recoverable(rig, command):
    job = rig.ranks(2, "descriptor", "collectives")
    for verb in ("suspend", "resume"):
        rig.ckpt(verb, "--pid", job.pid)
    to = ["--to", rig.path(), "--force"] * (command[0] == "save")

    # The count of words varies with the time that the ranks take to come level.
    for step in range(1, 1000):
        fault = {"FAULT": "both", "FAULT_AT": f"sendmsg:{step}"}
        outcome = rig.ckpt(*command, *to, "--pid", job.pid, fault=fault, code=None)
        if job.alive():
            rig.ckpt("recover", "--pid", job.pid)
        else:
            job.reap()
            rig.restore()
        rig.assert_unharmed(job)
        if outcome.code == 0:
            break
    assert 12 < step < 999


def test_a_resume_that_is_killed_at_each_word_can_be_repeated(rig):
    job = rig.ranks(2, "descriptor", "ipc")
    for step in range(1, 100):
        rig.ckpt("suspend", "--pid", job.pid)
        fault = {"FAULT": "both", "FAULT_AT": f"sendmsg:{step}"}
        if rig.ckpt("resume", "--pid", job.pid, fault=fault, code=None).code == 0:
            break
        rig.ckpt("recover", "--pid", job.pid)
        rig.assert_unharmed(job)
    assert 12 < step < 99


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["ExportToShareableHandle", "ImportFromShareableHandle"])
def test_no_rank_runs_until_all_have_their_shared_memory(rig, call):
    job = rig.ranks(2, "descriptor", "collectives")
    rig.ckpt("suspend", "--pid", job.pid)
    rig.set(f"fail-cuMem{call}", 999)
    rig.ckpt("resume", "--pid", job.pid, code=5).says("error 999", "recover")
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)


def test_a_lender_that_dies_while_suspended_does_not_keep_the_other_paused(rig):
    job = rig.ranks(2, "ipc")
    rig.ckpt("suspend", "--pid", job.pid)
    os.kill(job.pids[1], signal.SIGKILL)
    rig.ckpt("resume", "--pid", job.pid, code=6).says(str(job.pids[1]))
    wait_until(lambda: rig.ckpt("status", "--pid", job.pid)["state"] == "running", "it to run")
    rig.save(job, code=3).says(f"process {job.pids[1]}, which has ended")


def test_host_memory_from_cumemcreate_is_refused_in_an_untracked_job(rig):
    job = rig.ranks(1, "own_host_memory", prefix=())
    for command in (["check"], ["suspend"], ["save", "--to", rig.path(), "--engine", "driver"]):
        rig.ckpt(*command, "--pid", job.pid, code=3).says("from cuMemCreate", "--track")
    job.check()
    rig.save(job)
    rig.assert_unharmed(job)


@pytest.mark.gpu
@pytest.mark.parametrize("prefix", [(), TRACK], ids=["untracked", "tracked"])
def test_a_pool_on_the_host_is_refused_and_write_combined_memory_is_not(rig, prefix):
    job = rig.ranks(1, "host_pool", prefix=prefix)
    rig.save(job, code=3).says("memory pool")
    job.check()
    job = rig.ranks(1, "write_combined", prefix=prefix)
    rig.save(job)
    job.check()


@pytest.mark.unprivileged
def test_run_sets_only_the_defaults_that_the_user_has_not(rig):
    show = ["sh", "-c", "echo $NCCL_NVLS_ENABLE $NCCL_MNNVL_ENABLE $NCCL_IB_DISABLE"]
    env = rig.environment({"NCCL_IB_DISABLE": 0}, None)
    assert subprocess.check_output([*TRACK, *show], env=env) == b"0 0 0\n"
    assert subprocess.check_output([*TRACK[:2], *show], env=env) == b"0\n"
