"""A save of a tracked job that leaves its GPU little room, which goes by way of pinned RAM."""

import json
import os
import signal

import pytest

from harness import descendants, wait_until
from rig import LITTLE_ROOM, TRACK, named

MIB = 1 << 20

pytestmark = pytest.mark.simulated


def crowded_job(rig, **options):
    job = rig.job(tracked=True, **{"host": "1M"} | options)
    # Otherwise a fault could meet the self-tests.
    for command in ("suspend", "resume"):
        rig.ckpt(command, "--pid", job.pid)
    rig.leave_free(LITTLE_ROOM + options.get("children", 0) * 320 * MIB)
    return job


def save(rig, job, *flags, **options):
    """Returns the steps of its trace, by name."""
    rig.save(job, "--force", "--trace", rig.path("trace"), *flags, **options)
    events = json.loads(rig.path("trace").read_text())["traceEvents"]
    return {event["name"]: event for event in events if event["ph"] == "X"}


def assert_restores(rig, job, **options):
    job.check()
    job.end()
    rig.restore(**options)
    job.check()


@pytest.mark.parametrize("children", [0, 2])
def test_the_job_runs_on_before_any_of_its_gpu_memory_is_written(rig, children):
    job = crowded_job(rig, children=children)
    slow = {"FAULT_SLOW_US": 300_000, "FAULT_PATH": rig.root}
    command = ["save", "--pid", job.pid, "--to", rig.path(), "--io", "sync"]
    restores = rig.driver_calls().count("Restore")
    with rig.driver_held_in("Restore"):
        process = rig.spawn(*command, fault=slow)
        wait_until(lambda: rig.driver_calls().count("Restore") > restores, "the way back")
        written = sum(pack.stat().st_blocks for pack in rig.root.glob(".ckpt-partial-*/*.pack"))
    job.check()
    assert process.poll() is None
    assert process.wait(120) == 0
    assert written == 0
    rig.assert_tidy(job)
    assert_restores(rig, job)


@pytest.mark.parametrize("flags", [["--host-mem", "40M"], ["--compress", "never"]], ids=str)
@pytest.mark.parametrize("place", ["disk", "peer"])
def test_less_ram_than_the_memory_will_do(rig, place, flags):
    job = crowded_job(rig, gpu="70M")
    to = rig.serve().url("snap") if place == "peer" else rig.path()
    assert "encode beside the driver" in save(rig, job, *flags, to=to, spool=False)
    assert_restores(rig, job, source=to)


def test_with_no_ram_to_give_ckpt_makes_no_context(rig):
    job = crowded_job(rig)
    assert "pin RAM" not in save(rig, job, "--host-mem", "0")
    assert_restores(rig, job)


def test_only_what_the_parent_lacks_crosses_the_link(rig):
    job = crowded_job(rig)
    rig.save(job, to=rig.path("parent"))
    (rig.gpu / "encoded").unlink()
    assert "encode beside the driver" in save(rig, job, "--parent", rig.path("parent"))
    assert not (rig.gpu / "encoded").exists()
    assert_restores(rig, job)


def test_repeats_and_a_second_gpu(rig):
    rig.set("count", 2)
    for kind in ("mapped_memory", "on_two_gpus"):
        job = rig.python(kind, prefix=TRACK)
        rig.leave_free(LITTLE_ROOM, gpus=2)
        assert "encode beside the driver" in save(rig, job)
        assert_restores(rig, job)
        job.end()


def test_a_job_that_needs_the_room_of_ckpts_context_gets_it(rig):
    job = rig.python("take_more", rig.path("go"), 100 * MIB, prefix=TRACK)
    # The self-test has a context too.
    rig.save(job, to=rig.path("first"))
    rig.leave_free(LITTLE_ROOM)
    # The pause does not begin until CRIU has started.
    late = f"[[ $1 != dump ]] || until [[ -e {rig.path('taken')} ]]; do sleep 0.01; done"
    command = ["save", "--pid", job.pid, "--to", rig.path()]
    with rig.spawn(*command, *rig.wrap_criu(late)) as process:
        try:
            wait_until(lambda: contexts(rig, process), "ckpt's context")
            # A context takes 12 MiB, and so there are 94 with ckpt's and 106 without.
            rig.leave_free(82 * MIB)
            rig.path("go").touch()
            wait_until(lambda: len(job.lines("ready")) == 2, "the job's allocation")
            assert contexts(rig, process) == []
        finally:
            rig.set("occupied", 0)
            rig.path("taken").touch()
        assert process.wait(60) == 0
    assert_restores(rig, job)


def contexts(rig, process):
    pids = descendants(process.pid)
    return [file for pid in pids for file in rig.gpu.glob(f"dev/nvidia-vram-*-{pid}")]


@pytest.mark.parametrize("call", ["cuDevicePrimaryCtxRetain", "cuMemImportFromShareableHandle"])
def test_a_call_in_ckpts_context_may_fail(rig, call):
    job = crowded_job(rig)
    rig.set(f"fail-{call}", 999)
    outcome = rig.save(job, code=int(call == "cuMemImportFromShareableHandle"))
    assert f"own call of {call} failed with error 999" in outcome.stderr
    rig.assert_unharmed(job)


def test_a_spool_is_not_left_with_more_than_it_has_room_for(rig, mount):
    job = crowded_job(rig, gpu="100M")
    rig.set("fail-cuDevicePrimaryCtxRetain", 999)
    rig.save(job, "--spool", mount("64M"), "--compress", "never")
    assert_restores(rig, job)


def test_pinned_ram_leaves_room_for_the_spool_that_a_peer_needs(rig):
    job = crowded_job(rig, gpu="200M")
    rig.leave_free(850 * MIB)
    to = rig.serve().url("snap")
    assert "encode beside the driver" in save(rig, job, "--host-mem", "160M", to=to)
    assert_restores(rig, job, source=to)


def test_a_kernel_there_that_encodes_wrongly_fails_the_save(rig):
    job = crowded_job(rig)
    rig.set("bad-encoder")
    rig.save(job, code=1).says("does not match its hash")
    assert not rig.path().exists()
    rig.assert_unharmed(job)


@pytest.mark.parametrize("victim", ["holder", "worker", "interrupt"])
def test_a_death_in_mid_drain_costs_no_job(rig, victim):
    job = crowded_job(rig)
    rig.set("copy-delay-us", 100_000)
    before = rig.driver_calls().count("Checkpoint")
    with rig.driver_held_in("Checkpoint"):
        process = rig.spawn("save", "--pid", job.pid, "--to", rig.path())
        wait_until(lambda: rig.driver_calls().count("Checkpoint") > before, "the driver")
        wait_until(lambda: named("gpu-mem-holder", descendants(process.pid)), "the holder")
        (holder,) = named("gpu-mem-holder", descendants(process.pid))
        (worker,) = (int(file.name.rpartition("-")[2]) for file in contexts(rig, process))
        pid = {"holder": holder, "worker": worker, "interrupt": process.pid}
        os.kill(pid[victim], signal.SIGINT if victim == "interrupt" else signal.SIGKILL)
    assert process.wait(60) == (victim != "holder")
    rig.assert_unharmed(job)
    if victim == "holder":
        assert_restores(rig, job)
