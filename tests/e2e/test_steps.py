"""A job gets ready for its snapshot: on_snapshot, end_of_step and discard."""

import array
import importlib.util
import os
import sys
import time

import pytest

from harness import SOURCE, descendants, script, wait_until
from rig import TRACK, holdings, kill_at_once
from steps import go_on

PACKAGE = SOURCE / "tools/python"
sys.path.insert(0, str(PACKAGE))

import ckpt  # noqa: E402

NO_STEP = "ended no step in time"


def start(rig, *command, ready=1, prefix=()):
    path = filter(None, [str(PACKAGE), rig.env.get("PYTHONPATH")])
    env = rig.env | {"PYTHONPATH": os.pathsep.join(path)}
    return rig.start([*prefix, *script(*command)], ready, env=env, cwd=rig.root)


def assert_stopped_in_pairs(job, snapshots):
    steps = [row[2] for row in job.lines("callback")]
    assert len(steps) == 2 * snapshots and steps[::2] == steps[1::2]


def test_ranks_that_are_a_step_apart_stop_after_the_same_one(rig):
    job = start(rig, "step_jobs", "ranks", ready=3)
    assert NO_STEP not in rig.save(job).stderr
    assert NO_STEP not in rig.stop(job, "--force").stderr
    job = rig.adopt(rig.restore()["pid"], job.log, 3)
    go_on(job, 4)
    target = ["--to", rig.serve("--allow-restore").url(), "--clone"]
    moved = rig.adopt(rig.ckpt("migrate", "--pid", job.pid, *target)["pid"], job.log, 3)
    go_on(moved, 4)
    assert_stopped_in_pairs(job, 3)
    assert {row[3] for row in job.lines("step")} == {"whole"}


def test_a_job_that_ends_no_step_in_time_is_saved_as_it_is(rig):
    job = start(rig, "step_jobs", "evaluates")
    saved = rig.stop(job, "--lock-timeout", "0")
    assert NO_STEP in saved.stderr and saved["paused_seconds"] < saved["seconds"] - 2
    job = rig.adopt(rig.restore()["pid"], job.log)
    rig.path("train").touch()
    go_on(job, 3)
    assert job.lines("step")[1][3] == "restored" and job.lines("callback") == []


def test_a_job_goes_on_if_ckpt_dies_at_the_end_of_its_step(rig):
    job = start(rig, "step_jobs", "slow_callback")
    with rig.spawn("save", "--pid", job.pid, "--to", rig.path()) as command:
        wait_until(lambda: job.lines("callback"), "the callback")
        kill_at_once(descendants(command.pid))
    rig.path("return").touch()
    began = time.monotonic()
    go_on(job, 3)
    # After that long it would have given up waiting.
    assert time.monotonic() - began < 5
    rig.ckpt("recover", "--pid", job.pid)
    assert NO_STEP not in rig.save(job).stderr


def test_a_job_that_dies_in_its_callback_is_not_waited_for(rig):
    job = start(rig, "step_jobs", "slow_callback")
    with rig.spawn("save", "--pid", job.pid, "--to", rig.path(), "--lock-timeout", "0") as command:
        try:
            wait_until(lambda: job.lines("callback"), "the callback")
            job.end()
            assert command.wait(60) == 6
        finally:
            command.terminate()


def test_a_job_without_proc_does_not_run_out_of_descriptors(rig):
    job = start(rig, "step_jobs", "confined")
    before = holdings(job)
    go_on(job, 5)
    assert holdings(job) == before


def test_the_jobs_own_alarm_ends_its_wait_for_a_snapshot(rig):
    assert start(rig, "step_jobs", "alarmed").lines("ready")[0][2] == "alarm"


def test_a_section_that_waits_for_the_next_step_does_not_fail_a_save(rig):
    job = start(rig, "step_jobs", "section", ready=2)
    rig.save(job)
    go_on(job, 3)
    assert job.lines("callback")


@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
def test_what_a_callback_discards_is_left_out(rig, tracked):
    job = start(rig, "step_jobs", "scratch", prefix=TRACK * tracked)
    # What `auto` compresses depends on the host's load.
    whole = rig.save(job, "--compress", "always")["stored_bytes"]
    rig.ckpt("suspend", "--pid", job.pid)
    rig.ckpt("resume", "--pid", job.pid)
    rig.path("discard").touch()
    assert rig.stop(job, "--force", "--compress", "always")["stored_bytes"] < whole - (28 << 20)
    job = rig.adopt(rig.restore()["pid"], job.log)
    rig.save(job, "--force")
    assert [row[2] for row in job.lines("callback")] == ["True"] * 4
    assert job.log.read_text().count("ZeroDivisionError") == 4


@pytest.mark.unprivileged
def test_discard_refuses_what_it_cannot_clear_alone():
    def on_gpu(**fields):
        interface = {"data": (1 << 40, False), "shape": (4, 4), "typestr": "<f4"} | fields
        return type("Array", (), {"__cuda_array_interface__": interface})()

    numbers = array.array("d", range(1, 9))
    gaps = on_gpu(strides=(32, 4)), on_gpu(strides=(-16, 4)), memoryview(numbers)[::2]
    for buffer in (*gaps, b"read-only", on_gpu(data=(1 << 40, True))):
        with pytest.raises(ValueError, match="writable, contiguous"):
            ckpt.discard(buffer)
    assert all(numbers)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_ddp_is_saved_between_two_steps_without_its_gradients(rig):
    job = start(rig, "training_jobs", "ddp", "ckpt", ready=2)
    assert NO_STEP not in rig.stop(job).stderr
    job = rig.adopt(rig.restore()["pid"], job.log, 2)
    go_on(job, 6)
    assert_stopped_in_pairs(job, 1)
    assert [row[3] for row in job.lines("callback")] == ["none"] * 2
