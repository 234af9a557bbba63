"""Promise: after any verb the GPU can interrupt a tracked process, or the verb does not exit 0."""

from pathlib import Path

import pytest

from harness import script
from rig import BUILD
from test_cuda_checkpoint import alias

pytestmark = pytest.mark.simulated


def start(rig, *gpus, kind="on_gpus"):
    """The simulated kernel module must come behind the tracker, where the real one is."""
    rig.set("preemption")
    preload = f"{BUILD}/lib/ckpt/libckpt_tracker.so:{BUILD}/sim/libkernel_module.so"
    command = script("jobs", kind, *gpus)
    return rig.start(["env", f"LD_PRELOAD={preload}", *command], ready=max(len(gpus), 1))


def assert_preemptible(rig, job):
    job.check()
    for pid in job.pids:
        inner = Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].split("\n")[0]
        identity = f"{Path(f'/proc/{pid}/ns/pid').stat().st_ino}-{inner.split()[-1]}"
        assert (rig.gpu / f"trap-handler-{identity}").exists()
        assert (rig.gpu / f"preemption-mode-{identity}").read_text() == "2\n"


@pytest.mark.parametrize("engine", ["auto", "stream", "driver"])
@pytest.mark.parametrize("gpus", [[0], [0, 0]], ids=["alone", "ranks"])
def test_it_comes_back_after_every_verb(rig, gpus, engine):
    job = start(rig, *gpus)
    flags = ["--engine", engine]
    rig.ckpt("suspend", "--pid", job.pid, *flags)
    rig.ckpt("resume", "--pid", job.pid)
    assert_preemptible(rig, job)
    rig.save(job, *flags)
    assert_preemptible(rig, job)
    rig.stop(job, "--force", *flags)
    rig.restore()
    assert_preemptible(rig, job)
    target = rig.serve("--allow-restore").url()
    job.note_tree()
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", target, "--clone", *flags)
    assert_preemptible(rig, rig.adopt(moved["pid"], job.log, len(gpus)))


def test_it_comes_back_after_the_stand_in(rig):
    job = start(rig, 0)
    for _ in range(2):
        alias(rig, job, "--toggle")
    assert_preemptible(rig, job)


@pytest.mark.parametrize("engine", ["auto", "stream"])
@pytest.mark.parametrize("flaw", ["orders-read-early", "mode-ignored"])
def test_a_job_whose_repair_did_not_take_waits_for_another(rig, flaw, engine):
    job = start(rig, 0)
    rig.ckpt("suspend", "--pid", job.pid, "--engine", engine)
    rig.set(flaw)
    assert rig.ckpt("resume", "--pid", job.pid, code=5).says("Xid 109").ids == ["no-preemption"]
    rig.ckpt("recover", "--pid", job.pid, code=5).says("--allow no-preemption")
    (rig.gpu / flaw).unlink()
    rig.ckpt("recover", "--pid", job.pid)
    assert_preemptible(rig, job)
    rig.assert_tidy(job)


def test_a_failed_repair_ends_a_save_and_a_restore_unless_it_is_allowed(rig):
    job = start(rig, 0)
    rig.set("mode-ignored")
    rig.save(job, code=5).says("Xid 109")
    assert rig.ckpt("recover", "--pid", job.pid, "--allow", "no-preemption").ids == [
        "no-preemption"
    ]
    job.check()
    rig.stop(job, "--force")
    rig.restore(code=3).says("--allow no-preemption")
    job.reap()
    assert rig.restore("--allow", "no-preemption").ids == ["no-preemption"]
    rig.assert_unharmed(job)


def test_a_job_that_could_not_be_repaired_is_refused_beforehand(rig):
    rig.set("unknown-orders")
    job = start(rig, 0)
    for verb in (["check"], ["suspend"], ["save", "--to", rig.path()]):
        rig.ckpt(*verb, "--pid", job.pid, code=3).says("--allow no-preemption")
    assert "Lock" not in rig.driver_calls()
    assert set(rig.save(job, "--allow", "no-preemption").ids) == {"no-preemption"}
    rig.assert_unharmed(job)
