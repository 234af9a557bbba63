"""Trainers with and without ckpt.torch. The jobs of a test run side by side, to save time."""

import importlib.util
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import GIB, SOURCE, script, wait_until
from rig import REAL_GPU, TRACK
from steps import assert_same_as_uninterrupted, go_on

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def start(rig, kind, cooperates=False, **variables):
    """Does not wait for it to be ready."""
    command = [*TRACK, *script("training_jobs", kind, *["ckpt"] * cooperates)]
    path = filter(None, [str(SOURCE / "tools/python"), rig.env.get("PYTHONPATH")])
    env = rig.env | {"PYTHONPATH": os.pathsep.join(path)} | variables
    return rig.start(command, ready=0, env=env, cwd=rig.root)


def kill_and_restore(rig, job, times):
    snapshot = job.log.with_suffix(".snapshot")
    for _ in range(times):
        go_on(job, 2)
        time.sleep(random.random() / 20)
        rig.save(job, "--force", to=snapshot)
        go_on(job, 2)
        job.end()
        job = rig.adopt(rig.restore(source=snapshot)["pid"], job.log)
    go_on(job, 10)
    return job


def test_a_trainer_that_is_killed_again_and_again_ends_with_the_same_weights(rig):
    kills = 10 if REAL_GPU else 1
    jobs = [start(rig, "plain", cooperates) for cooperates in (False, True)]
    uninterrupted = start(rig, "plain")
    for job in (*jobs, uninterrupted):
        job.wait_ready()
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(lambda job: kill_and_restore(rig, job, kills), jobs))
    assert [row[3] for row in jobs[1].lines("callback")] == ["none"] * kills
    assert_same_as_uninterrupted(lambda: uninterrupted, *jobs)


@pytest.mark.gpu
def test_trainer_lightning_and_fsdp_are_saved_between_two_steps(rig):
    # Lightning keeps its gradients until the next forward pass has run.
    kinds = {"trainer": "none", "lightning": "gradients", "fsdp": "none"}
    pairs = [(start(rig, kind, cooperates=True), start(rig, kind)) for kind in kinds]
    for pair in pairs:
        for job in pair:
            job.wait_ready()
    for (job, uninterrupted), gradients in zip(pairs, kinds.values(), strict=True):
        restored = kill_and_restore(rig, job, 1)
        assert [row[3] for row in job.lines("callback")] == [gradients]
        assert "callback failed" not in job.log.read_text()
        assert_same_as_uninterrupted(lambda other=uninterrupted: other, restored)
        uninterrupted.end()


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_qlora_with_a_paged_optimiser_matches_an_uninterrupted_run(rig):
    job = start(rig, "qlora").wait_ready()
    for flags in ([], ["--keep-context"]):
        rig.ckpt("suspend", "--pid", job.pid, *flags)
        rig.ckpt("resume", "--pid", job.pid)
        go_on(job, 2)
    restored = kill_and_restore(rig, job, 3)
    # Untracked, so that it has the driver's own managed memory.
    plain = rig.start(script("training_jobs", "qlora"))
    assert_same_as_uninterrupted(lambda: plain, restored)
    go_on(plain, 2)
    states = [{tuple(row[2:]) for row in one.lines("paged")} for one in (restored, plain)]
    assert len(states[0]) > 10 and states[0] <= states[1]
    assert all(0 < int(size) < GIB for size, _ in states[0])


@pytest.mark.gpu
def test_free_blocks_are_left_out_and_another_threads_are_left_alone(rig, record_property):
    settings = [
        {},
        {"CKPT_TORCH_KEEP_CACHE": "1"},
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ]
    jobs = [start(rig, "littered", True, **variables) for variables in settings]
    tidy = [rig.save(job.wait_ready(), "--force")["stored_bytes"] for job in jobs]
    rig.path("litter").touch()
    growth = []
    for job, before in zip(jobs, tidy, strict=True):
        wait_until(lambda job=job: job.lines("littered"), "free blocks")
        assert int(job.lines("littered")[0][2]) >= 2 * GIB
        growth.append(rig.save(job, "--force")["stored_bytes"] - before)
    record_property("MiB that 2 GiB of free blocks add:", [size >> 20 for size in growth])

    rig.path("race").touch()
    for job in jobs:
        wait_until(lambda job=job: job.lines("racing"), "the other thread")
        rig.ckpt("suspend", "--pid", job.pid)
        rig.ckpt("resume", "--pid", job.pid)
        go_on(job, 10)
        assert len(job.lines("callback")) == 3 and job.lines("damaged") == []
        assert "Traceback" not in job.log.read_text()
    assert max(growth) < GIB // 8
