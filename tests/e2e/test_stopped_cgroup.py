"""Promise: a signal to ckpt's whole cgroup neither costs the job nor leaves it paused.

CKPT_FAULTS sets the number of signals of each kind in each seeded test, and CKPT_SEED the first
seed. A failure names the seed that replays it.
"""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time

import pytest

from cgroups import Unit, without_cgroups
from harness import descendants, process_state, signal_all, wait_until
from rig import TRACK

VERBS = ["save", "stop", "suspend", "to-disk", "resume", "migrate", "restore"]


class Trial:
    """A job with 400 threads, and commands that are stopped from outside."""

    def __init__(self, rig, version, tracked):
        self.rig, self.unit = rig, Unit(rig, version)
        self.job = rig.python("threaded", 400, prefix=TRACK * tracked)
        self.server = rig.serve("--allow-restore")
        rig.save(self.job)
        self.seconds = {}

    def command(self, verb):
        rig, pid = self.rig, ["--pid", self.job.pid]
        if verb == "resume":
            rig.ckpt("suspend", *pid)
        if verb == "restore":
            self.job.end()
        save = ["save", *pid, "--to", rig.path(), "--force"]
        return {
            "save": save,
            "stop": [*save, "--stop"],
            "suspend": ["suspend", *pid],
            "to-disk": ["suspend", *pid, "--to", rig.path("state")],
            "resume": ["resume", *pid],
            "migrate": [
                "migrate",
                *pid,
                "--to",
                self.server.url(),
                "--clone",
                "--pidfile",
                rig.path("pid"),
            ],
            "restore": ["restore", "--from", rig.path()],
        }[verb]

    def snapshot_id(self):
        return self.rig.ckpt("inspect", self.rig.path())["id"]

    def run(self, verb, number=None, share=None):
        """Signals the cgroup after that share of the verb's usual time. True if it was in time."""
        rig, before = self.rig, self.snapshot_id()
        process = rig.spawn(*self.command(verb), prefix=self.unit.prefix)
        wait_until(lambda: self.unit.members() or process.poll() is not None, "ckpt to start")
        start = time.monotonic()
        was_in_time = False
        if number:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(share * self.seconds[verb])
            was_in_time = process.poll() is None and self.unit.signal(number)
        errors = process.communicate(timeout=120)[1]
        # A time from when the host was busier would make most signals come too late.
        if not was_in_time:
            self.seconds[verb] = time.monotonic() - start
        assert number or process.returncode == 0, errors
        if verb == "restore":
            self.clear_restored_job(errors)
        else:
            self.unit.wait_until_empty()
            self.judge(verb, before, errors)
        rig.ckpt("verify", rig.path())
        self.job.check()
        return was_in_time

    def clear_restored_job(self, errors):
        """A restored job joins the command's cgroup, and so is stopped along with it."""
        self.unit.signal(signal.SIGKILL)
        self.unit.wait_until_empty()
        assert self.rig.ckpt("recover", "--pid", self.job.pid, code=None).code in (3, 6), errors
        self.come_back()

    def come_back(self):
        self.job.reap()
        self.rig.strays()
        self.job = self.rig.adopt(self.rig.restore()["pid"], self.job.log)

    def judge(self, verb, before, errors):
        """Nobody runs `recover`: the job must run, or be where the command was to put it."""
        rig, job = self.rig, self.job
        wait_until(lambda: "ckpt-guardian" not in rig.strays(), "the guardian to finish", 120)
        if not job.alive():
            if verb == "migrate":
                moved = rig.adopt(int(rig.path("pid").read_text()), job.log)
                moved.check()
                moved.end()
            else:
                assert (verb, self.snapshot_id() != before) == ("stop", True), errors
            return self.come_back()
        state = rig.ckpt("status", "--pid", job.pid)["state"]
        if state == "suspended" and verb in ("suspend", "to-disk", "resume"):
            rig.ckpt("resume", "--pid", job.pid)
        else:
            assert state == "running", errors
        return shutil.rmtree(rig.path("state"), ignore_errors=True)


@pytest.mark.parametrize(("version", "tracked"), [(1, True), (1, False), (2, True), (2, False)])
@pytest.mark.long
def test_seeded_signals_to_the_cgroup_never_cost_the_job(rig, version, tracked):
    trial = Trial(rig, version, tracked)
    for verb in VERBS:
        trial.run(verb)
    seed = int(os.environ.get("CKPT_SEED", 1 + 1000 * version + 500 * tracked))
    for number in (signal.SIGTERM, signal.SIGKILL):
        fired = 0
        while fired < int(os.environ.get("CKPT_FAULTS", len(VERBS))):
            verb = VERBS[seed % len(VERBS)]
            try:
                fired += trial.run(verb, number, random.Random(seed).random())
            except Exception as failure:
                pytest.fail(f"CKPT_SEED={seed} ({verb}, {number.name}): {failure!r}")
            seed += 1


def signal_while_criu_is_in_the_job(rig, job, unit, send):
    # So even a signal that is late comes within the pause.
    with rig.driver_held_in("Restore"):
        save = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), prefix=unit.prefix)
        wait_until(lambda: process_state(job.pid) == "t", "CRIU to seize the job", interval=0)
        send(save)
    save.communicate(timeout=60)
    return save.returncode


@pytest.mark.parametrize("version", [1, 2])
def test_neither_criu_nor_the_holder_is_in_the_cgroup_during_the_dump(rig, version):
    unit, job = Unit(rig, version), rig.python("threaded", 400, prefix=TRACK)

    def kill(save):
        assert sorted(unit.members()) == sorted(descendants(save.pid)[:2])
        unit.signal(signal.SIGKILL)

    assert signal_while_criu_is_in_the_job(rig, job, unit, kill) == -signal.SIGKILL
    rig.assert_unharmed(job)


def test_sigterm_to_each_of_ckpts_processes_undoes_a_save(rig):
    unit, job = Unit(rig, 2), rig.python("threaded", 400)

    def terminate(save):
        signal_all(descendants(save.pid), signal.SIGTERM)

    assert signal_while_criu_is_in_the_job(rig, job, unit, terminate) == 1
    rig.assert_unharmed(job)


def test_criu_outlives_a_sigterm_while_it_holds_the_job(rig):
    job, sender = rig.job(), rig.path("sender")
    sender.write_text("#!/bin/sh\n[ $CRTOOLS_SCRIPT_ACTION != post-dump ] || kill -TERM $PPID\n")
    sender.chmod(0o700)
    rig.save(job, *rig.wrap_criu(f'[ "$1" != dump ] || set -- "$@" --action-script {sender}'))
    rig.assert_unharmed(job)


def test_a_cgroup_that_cannot_be_left_is_refused(rig):
    unit, hidden = Unit(rig, 2), without_cgroups(rig)
    job = rig.start([*hidden, *rig.sample_command()])
    prefix = [*unit.prefix, *hidden]
    assert rig.ckpt("check", "--pid", job.pid, prefix=prefix, code=3).ids[0] == "no-cgroups"
    rig.save(job, prefix=prefix, code=3).says("--allow no-cgroups")
    assert rig.save(job, "--allow", "no-cgroups", prefix=prefix).ids == ["no-cgroups"]
    job.check()
