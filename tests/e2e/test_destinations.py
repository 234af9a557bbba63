"""Promise: a command destroys nothing but the snapshot that it was told to replace."""

import itertools
import os
import shutil
import subprocess
import time

import pytest

from harness import descendants, wait_until
from rig import CKPT, kill_at_once

pytestmark = [pytest.mark.simulated, pytest.mark.job_size("small")]


def mounted(rig, *arguments):
    point = rig.path("mounted")
    point.mkdir()
    subprocess.run(["mount", *arguments, point], check=True)
    rig.callback(subprocess.run, ["umount", "--lazy", point], check=True)
    return point


def start_copy(rig, destination, source):
    """Returns a function that lets a `copy --force` finish, which has begun and waits for input."""
    stream = subprocess.run([CKPT, "copy", source, "-"], capture_output=True, check=True).stdout
    copy = rig.spawn("copy", "-", destination, "--force", stdin=subprocess.PIPE)
    rig.callback(copy.kill)
    wait_until(
        lambda: list(destination.parent.glob(".ckpt-partial-*/*.claim")), "the copy to begin"
    )

    def finish():
        copy.stdin.buffer.write(stream)
        copy.communicate()
        return copy.returncode

    return copy, finish


@pytest.mark.parametrize("way", ["bind mount", "server", "earlier copy", "no claim"])
def test_force_spares_a_suspended_jobs_state(rig, way):
    job = rig.job()
    rig.save(job)
    state = rig.path("store/state")
    if way == "earlier copy":
        _, finish = start_copy(rig, state, rig.path())
    rig.ckpt("suspend", "--pid", job.pid, "--to", state)
    if way == "earlier copy":
        assert finish() == 1
    elif way == "server":
        server = rig.serve(directory=state.parent)
        rig.ckpt("copy", rig.path(), server.url("state"), "--force", code=3).says("GPU state")
    else:
        if way == "no claim":
            next(state.glob("*.claim")).unlink()
        other = mounted(rig, "--bind", state.parent) / "state"
        rig.ckpt("copy", rig.path(), other, "--force", code=3).says("GPU state")
    rig.ckpt("resume", "--pid", job.pid)
    job.check()
    assert not state.exists()


def test_force_spares_the_snapshot_that_a_paused_job_depends_on(rig):
    job = rig.job()
    rig.save(job, to=rig.path("other"))
    rig.set("occupy-after-checkpoint", 16 << 30)
    rig.save(job, "--host-mem", "1M", code=5)
    elsewhere = {"CKPT_STATE_DIR": rig.path("elsewhere")}
    rig.ckpt("copy", rig.path("other"), rig.path(), "--force", env=elsewhere, code=3).says("in use")
    rig.set("occupied", 0)
    rig.ckpt("recover", "--pid", job.pid)
    rig.ckpt("copy", rig.path("other"), rig.path(), "--force")
    rig.assert_unharmed(job)


def test_force_keeps_a_file_that_appears_meanwhile(rig):
    job = rig.job()
    rig.save(job)
    rig.save(job, to=rig.path("new"))
    new = rig.ckpt("inspect", rig.path("new"))["id"]
    _, finish = start_copy(rig, rig.path(), rig.path("new"))
    rig.path("snap/notes.txt").write_text("mine")
    assert finish() == 0
    assert rig.path("snap/notes.txt").read_text() == "mine"
    assert rig.ckpt("inspect", rig.path())["id"] == new
    assert len(list(rig.path().glob("*.index"))) == 1
    rig.ckpt("verify", rig.path())


def test_force_works_on_an_overlays_lower_layer(rig, mount):
    job = rig.job()
    layers = mount("512M")
    rig.save(job, to=layers / "lower/snap")
    for name in ("upper", "work"):
        (layers / name).mkdir()
    options = (
        f"lowerdir={layers}/lower,upperdir={layers}/upper,workdir={layers}/work,redirect_dir=off"
    )
    snapshot = mounted(rig, "-t", "overlay", "-o", options, "overlay") / "snap"
    rig.stop(job, "--force", to=snapshot)
    assert len(list(snapshot.glob("*.index"))) == 1
    rig.restore(source=snapshot)
    job.check()


def test_readers_see_one_snapshot_or_the_other_while_it_is_replaced(rig):
    rig.save(rig.job(gpu=0, host="1M"), to=rig.path("source"))
    rig.ckpt("copy", rig.path("source"), rig.path())
    script = 'for i in $(seq 100); do "$0" copy --quiet --force "$1" "$2" || exit; done'
    writer = subprocess.Popen(
        ["sh", "-c", script, CKPT, rig.path("source"), rig.path()], env=rig.env
    )
    while writer.poll() is None:
        rig.ckpt("verify", rig.path())
    assert writer.returncode == 0


def left_by_a_dead_copy(rig, store):
    dead, _ = start_copy(rig, store / "dead", rig.path())
    kill_at_once(descendants(dead.pid))
    dead.wait()
    (left,) = store.iterdir()
    return left


def killed_at_each_step(rig, store, *command, **fault):
    """Runs the command on `store` as it is now, and yields after each death."""
    before = shutil.copytree(store, rig.path("before"))
    for step in itertools.count(1):
        shutil.rmtree(store)
        shutil.copytree(before, store)
        kill = {"FAULT": "both", "FAULT_AT": step, "FAULT_PATH": store, "FAULT_REMOVAL": 1}
        if rig.ckpt(*command, fault=kill | fault, code=None).code == 0:
            assert step > 10
            return
        assert rig.path("faults.log.fired").exists()
        wait_until(lambda: not rig.strays(), "the worker to end")
        yield


def prune_hours_later(rig, store):
    """Only what holds no data may wait that long."""
    rig.ckpt("prune", store, "--keep", 5)
    for left in store.glob(".ckpt-partial-*"):
        assert os.listdir(left) in ([], ["claim.new"])
        os.utime(left, (time.time() - 2 * 3600,) * 2)
    rig.ckpt("prune", store, "--keep", 5)


@pytest.mark.parametrize("way", ["new", "swapped", "in place"])
def test_a_copy_killed_at_any_step_is_swept_and_blocks_nothing(rig, way):
    rig.save(rig.job(gpu=0, host="1M"))
    store = rig.path("store")
    store.mkdir()
    copy = ["copy", "--force", rig.path(), store / "snap"]
    if way != "new":
        rig.ckpt(*copy)
    for _ in killed_at_each_step(rig, store, *copy, FAULT_DENY="exchange" * (way == "in place")):
        prune_hours_later(rig, store)
        assert set(os.listdir(store)) <= {"snap"}, rig.watched_calls()[-1]
        if way != "new":
            rig.ckpt("verify", store / "snap")
        rig.ckpt(*copy)


def test_a_sweep_killed_at_any_step_is_finished_by_the_next(rig):
    rig.save(rig.job(gpu=0, host="1M"))
    store = rig.path("store")
    left = left_by_a_dead_copy(rig, store)
    for number in range(20):
        (left / f"{left.name[-16:]}-{number:05}.pack").touch()
    for _ in killed_at_each_step(rig, store, "prune", store, "--keep", 5):
        prune_hours_later(rig, store)
        assert os.listdir(store) == []


def test_a_sweep_spares_unclaimed_directories_that_are_new_or_hold_data(rig):
    store = rig.path("store")
    new, old = (store / f".ckpt-partial-{digit * 16}" for digit in "ab")
    kept = [new / "claim.new", old / "claim.new", old / f"{'b' * 16}-00000.pack"]
    for file in kept:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.touch()
    os.utime(old, (0, 0))
    rig.ckpt("prune", store, "--keep", 5)
    assert all(file.exists() for file in kept)


@pytest.mark.job_size("usual")
def test_a_save_sweeps_what_dead_commands_left_and_nothing_else(rig):
    job, paused = rig.job(), rig.job()
    rig.save(job)
    store = rig.path("store")
    left = left_by_a_dead_copy(rig, store)
    rig.save(job, to=store / "first")
    assert not left.exists()

    _, finish = start_copy(rig, store / "slow", rig.path())
    kill = {"FAULT": "both", "FAULT_AT": "pwrite:9"}
    rig.save(paused, "--stop", "--io", "sync", to=store / "cut", fault=kill, code=None)
    rig.save(job, to=store / "second", env={"CKPT_STATE_DIR": rig.path("elsewhere")})
    assert finish() == 0
    rig.ckpt("recover", "--pid", paused.pid)
    rig.assert_unharmed(paused)


def test_a_manifest_that_cannot_be_read_is_reported_as_such_and_kept(rig):
    job = rig.job()
    rig.save(job)
    before = rig.ckpt("inspect", rig.path())["id"]
    fault = {"FAULT": "EIO", "FAULT_AT": "pread:1", "FAULT_PATH": rig.path("snap/manifest.json")}
    rig.save(job, "--force", "--stop", fault=fault, code=3).says("Input/output error", "manifest")
    assert rig.ckpt("inspect", rig.path())["id"] == before
    rig.assert_unharmed(job)
