"""The device engine never costs the job, whatever fails. test_faults.py has its seeded faults."""

import contextlib
import os
import signal
import subprocess

import pytest

from harness import children_of, descendants, process_state, wait_until
from rig import BUILD, TRACK, biggest_pack, flip, named

MIB = 1 << 20
COMMANDS = {
    "save": lambda rig: ["save", "--to", rig.path(), "--force"],
    "stop": lambda rig: ["save", "--to", rig.path(), "--force", "--stop"],
    "suspend": lambda rig: ["suspend"],
    "to-disk": lambda rig: ["suspend", "--to", rig.path("state")],
}


def small_job(rig, **options):
    job = rig.job(tracked=True, **{"gpu": "12M", "host": "1M"} | options)
    # Otherwise a fault could meet the self-test.
    for command in ("suspend", "resume"):
        rig.ckpt(command, "--pid", job.pid)
    return job


def holders(among=None):
    """Waits for one, since a holder takes its name only once it runs."""

    def look():
        return named("gpu-mem-holder", among or children_of(os.getpid()))

    wait_until(look, "a holder")
    return look()


def kill_while_held(rig, job):
    """Leaves a plain save dead at a moment when only descriptors keep the job's memory."""
    rig.save(job, "--io", "sync", to=rig.path("trial"), fault={})
    calls = [call[0] for call in rig.watched_calls()]
    before_the_driver_copies = calls[: calls.index("pwrite")].count("sendmsg")
    fault = {"FAULT": "both", "FAULT_AT": f"sendmsg:{before_the_driver_copies + 1}"}
    assert rig.save(job, "--io", "sync", fault=fault, code=None).code == -9
    wait_until(lambda: rig.ckpt("status", "--pid", job.pid)["state"] == "interrupted", "its death")
    assert len(holders()) == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_before_each_word_to_the_tracker(rig, command):
    job = small_job(rig)

    def run(fault):
        rig.ckpt(*COMMANDS[command](rig), "--pid", job.pid, fault=fault, code=None)
        steps = [call[0] for call in rig.watched_calls()].count("sendmsg")
        if job.alive():
            rig.ckpt("recover", "--pid", job.pid)
        else:
            job.reap()
            rig.restore()
        rig.assert_unharmed(job)
        return steps

    steps = run({})
    assert steps >= 6
    for step in range(1, steps + 1):
        run({"FAULT": "both", "FAULT_AT": f"sendmsg:{step}"})


@pytest.mark.parametrize("place", ["ram", "disk", "held"])
def test_a_recover_that_is_killed_at_each_word_can_be_repeated(rig, place):
    job = small_job(rig)
    if place == "held":
        kill_while_held(rig, job)
    else:
        rig.ckpt("suspend", "--pid", job.pid, *["--to", rig.path()] * (place == "disk"))
    for step in range(1, 30):
        fault = {"FAULT": "both", "FAULT_AT": f"sendmsg:{step}"}
        if rig.ckpt("recover", "--pid", job.pid, fault=fault, code=None).code == 0:
            break
    assert step > 2
    rig.assert_unharmed(job)


def test_the_holder_ignores_signals_and_ends_with_the_job(rig):
    job = small_job(rig)
    kill_while_held(rig, job)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        os.kill(holders()[0], number)
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)
    first = rig.path("trial").rename(rig.path("first"))
    kill_while_held(rig, job)
    job.end()
    wait_until(lambda: not rig.strays(), "the holder to end", 10)
    rig.ckpt("recover", "--pid", job.pid, code=3)
    rig.ckpt("verify", first)


@contextlib.contextmanager
def save_held_at(rig, job, call, *flags):
    """Yields a save that has made that call for each process, and waits for the top one's."""
    hold = rig.gpu / f"hold-{call}-{job.pid}"
    hold.touch()
    wanted = rig.driver_calls().count(call) + len(job.pids)
    save = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), *flags)
    wait_until(lambda: rig.driver_calls().count(call) >= wanted, f"the driver's {call}")
    yield save
    hold.unlink()


@pytest.mark.simulated
@pytest.mark.parametrize("is_interrupted", [False, True], ids=["finished", "interrupted"])
def test_the_holders_death_costs_nothing_while_ckpt_lives(rig, is_interrupted):
    job = small_job(rig)
    with save_held_at(rig, job, "Checkpoint") as save:
        commands = descendants(save.pid)[:2]
        (holder,) = holders(descendants(save.pid))
        os.kill(holder, signal.SIGKILL)
        # To the worker too, so that it does not depend on when the signal is passed on.
        for pid in commands * is_interrupted:
            os.kill(pid, signal.SIGINT)
    assert save.wait(60) == int(is_interrupted)
    rig.assert_unharmed(job)


@pytest.mark.simulated
@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
@pytest.mark.parametrize(("call", "flags"), [("Checkpoint", ["--stop"]), ("Restore", [])])
def test_one_process_that_dies_costs_neither_the_others_nor_a_sound_snapshot(
    rig, tracked, call, flags
):
    job = rig.python("parent_and_child", ready=2, prefix=TRACK * tracked)
    for command in ("suspend", "resume"):
        rig.ckpt(command, "--pid", job.pid)
    with save_held_at(rig, job, call, *flags) as save:
        child = job.pids.pop()
        if call == "Checkpoint":
            wait_until(lambda: not list(rig.gpu.glob(f"dev/nvidia-vram-*-{child}")), "its memory")
        os.kill(child, signal.SIGKILL)
        wait_until(lambda: process_state(child) in ("", "Z"), "its end")
    assert save.wait(60) == 6
    if rig.path().exists():
        rig.ckpt("verify", rig.path())
    rig.assert_unharmed(job)


@pytest.mark.simulated
@pytest.mark.parametrize("command", ["save", "suspend", "to-disk"])
def test_any_driver_call_of_the_tracker_may_fail(rig, command):
    job = small_job(rig)
    calls = "cuMemHostRegister cuMemUnmap cuMemCreate cuMemMap cuMemSetAccess ckpt_hash ckpt_encode"
    more = "cuMemExportToShareableHandle cuMemImportFromShareableHandle"
    for call in [*calls.split(), *(more if command == "save" else "ckpt_decode").split()]:
        rig.set(f"fail-{call}", 999)
        outcome = rig.ckpt(*COMMANDS[command](rig), "--pid", job.pid, code=None)
        if outcome.code == 0:
            outcome = rig.ckpt("resume", "--pid", job.pid, code=5)
            rig.ckpt("recover", "--pid", job.pid)
        assert outcome.code in (1, 5), call
        outcome.says("error 999")
        rig.assert_unharmed(job)


@pytest.mark.simulated
def test_auto_falls_back_to_the_stream_engine_if_the_kernels_do_not_load(rig):
    job = rig.job(tracked=True)
    rig.set("fail-cuModuleLoadData", 222)
    rig.save(job, "--engine", "device", code=1).says("cuModuleLoadData")
    rig.set("fail-cuModuleLoadData", 222)
    assert rig.save(job)["engine"] == "stream"
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_kernels_that_fail_their_self_test_are_not_used(rig):
    job = rig.job(tracked=True)
    rig.set("bad-encoder")
    suspended = rig.ckpt("suspend", "--pid", job.pid)
    assert (suspended["engine"], "self-test" in suspended.stderr) == ("stream", True)
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_a_kernel_that_encodes_wrongly_fails_the_save(rig):
    job = small_job(rig)
    rig.set("bad-encoder")
    rig.save(job, "--stop", code=1).says("does not match its hash")
    rig.assert_unharmed(job)


def test_a_damaged_chunk_never_reaches_the_job(rig):
    job = small_job(rig, gpu="40M")
    rig.stop(job)
    before = job.log.read_text()
    pack = biggest_pack(rig.path())
    flip(pack, 5000)
    rig.restore(code=4).says(pack.name)
    assert job.log.read_text() == before
    flip(pack, 5000)
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.parametrize("flags", [[], ["--stop"]], ids=str)
def test_a_disk_that_fills_up_is_undone(rig, mount, flags):
    job = small_job(rig, gpu="300M")
    rig.save(job, *flags, to=mount("64M") / "snap", code=None).says("space")
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_a_full_gpu_refuses_a_resume_and_keeps_held_memory_for_later(rig):
    job = small_job(rig, gpu="40M")
    rig.ckpt("suspend", "--pid", job.pid)
    rig.set("occupied", (16 << 30) - 40 * MIB)
    rig.ckpt("resume", "--pid", job.pid, code=3)
    rig.set("occupied", 0)
    rig.ckpt("resume", "--pid", job.pid)

    # Room for the driver's part, but not for a copy of the held memory.
    rig.set("occupy-after-checkpoint", (16 << 30) - 75 * MIB)
    rig.save(job, code=5).says("out of GPU memory", "recover")
    rig.set("occupied", 0)
    rig.ckpt("recover", "--pid", job.pid)
    assert not rig.path().exists()
    rig.assert_unharmed(job)


def test_a_capture_that_never_ends_times_out_and_leaves_the_job_running(rig):
    job = rig.python("capturing", prefix=TRACK)
    rig.save(job, "--lock-timeout", "600ms", code=1).says("--lock-timeout")
    job.check()
    rig.save(job)
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_the_stand_in_works_on_a_tracked_job_and_names_resume_for_a_suspended_one(rig):
    def toggle():
        command = [BUILD / "libexec/ckpt/bin/cuda-checkpoint", "--toggle", "--pid", str(job.pid)]
        return subprocess.run(command, env=rig.env, capture_output=True, text=True, check=False)

    job = small_job(rig)
    assert [toggle().returncode for _ in range(2)] == [0, 0]
    rig.ckpt("suspend", "--pid", job.pid)
    assert "ckpt resume" in toggle().stderr
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)
