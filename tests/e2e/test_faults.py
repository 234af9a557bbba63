"""Promise: whatever happens to ckpt or its disk, the job runs on and snapshots are whole.

CKPT_FAULTS sets the number of seeded faults, and CKPT_SEED the first seed; a failure names the
seed that replays it. CKPT_CYCLES sets the length of the leak test.
"""

import errno
import os
import random
import shutil
from pathlib import Path

import pytest

from harness import descendants, number_in, process_state, wait_until
from power_loss import assert_whole_or_absent
from rig import LITTLE_ROOM, TRACK, Outcome

pytestmark = pytest.mark.simulated

SCENARIOS = ["stop", "spooled", "direct", "driver", "to-ram", "to-disk", "resume", "restore"]
KILLS = ["worker", "foreground", "both", "INT", "TERM"]


class Trial:
    """One job, put through commands that go wrong."""

    def __init__(self, rig, tracked=False, prefix=(), host="2M", flags=()):
        self.rig = rig
        self.flags = flags
        command = rig.sample_command(gpu="24M", host=host, children=1)
        self.job = rig.start([*prefix, *TRACK * tracked, *command], ready=2)
        self.snapshot = rig.path("out/snap")
        rig.save(self.job, to=self.snapshot)
        self.steps = {}

    def prepare(self, scenario):
        """Brings about the state that the scenario starts from, and returns its command."""
        rig, pid, state = self.rig, self.job.pid, self.rig.path("out/state")
        if scenario == "resume":
            rig.ckpt("suspend", "--pid", pid, "--to", state)
        if scenario == "restore":
            self.job.end()
        save = ["save", "--pid", pid, "--to", self.snapshot, "--force"]
        return {
            "stop": [*save, "--stop"],
            "spooled": [*save, *self.flags],
            "direct": [*save, "--spool", rig.spool / "none" / "usable", "--host-mem", "20M"],
            "driver": [*save, "--engine", "driver"],
            "to-ram": ["suspend", "--pid", pid],
            "to-disk": ["suspend", "--pid", pid, "--to", state],
            "resume": ["resume", "--pid", pid],
            "restore": ["restore", "--from", self.snapshot],
        }[scenario] + ["--io", "sync"]

    def run(self, scenario, fault):
        rig, job = self.rig, self.job
        before = rig.ckpt("inspect", self.snapshot)["id"]
        outcome = rig.ckpt(*self.prepare(scenario), fault=fault, code=None)
        calls = rig.watched_calls()
        assert outcome.code in (0, 1, 3, 5, -9) or (outcome.code, scenario) == (6, "stop")

        replaced = rig.ckpt("inspect", self.snapshot)["id"] != before
        if fault.get("FAULT") in ("ENOSPC", "EIO") and outcome.code != 0 and scenario != "resume":
            assert outcome.code in (1, 3), outcome.stderr
            cause = os.strerror(getattr(errno, fault["FAULT"]))
            assert (
                outcome.code == 1 or scenario == "restore" or cause in outcome["error"]["message"]
            )
            assert not replaced
        if outcome.code in (1, 3) and scenario not in ("resume", "restore"):
            job.check()
        recovered = rig.ckpt("recover", "--pid", job.pid, code=None)
        if recovered.code != 0:
            # The job may be absent only if it was meant to be, or was not yet there.
            assert scenario == "restore" or (scenario == "stop" and replaced), recovered.stderr
            job.reap()
            rig.restore(source=self.snapshot)
        rig.ckpt("verify", self.snapshot)
        rig.assert_unharmed(job)
        assert os.listdir(rig.path("out")) == ["snap"]
        return outcome, calls

    def run_under_stress(self, scenario, fault, choose, limited):
        """The same with little memory for the job and perhaps for ckpt, and a rival command."""
        rig, job = self.rig, self.job
        before = rig.ckpt("inspect", self.snapshot)["id"]
        command = self.prepare(scenario)
        rig.leave_headroom(
            choose.choice([24, 100, 250, 400, 600]) << 20 if job.alive() else 1 << 30
        )
        rivals = [
            ["save", "--pid", job.pid, "--to", self.snapshot, "--force"],
            ["suspend", "--pid", job.pid],
            ["recover", "--pid", job.pid],
            ["copy", rig.path("spare"), self.snapshot, "--force"],
            ["copy", rig.path("spare"), rig.path("out/state"), "--force"],
            ["verify", self.snapshot],
            *[command] * (scenario != "stop"),
        ]
        delay = ["sh", "-c", f'sleep {choose.random() / 4:.3f}; exec "$@"', "-"]
        rival = rig.spawn(*choose.choice(rivals), "--json", prefix=delay)
        outcome = rig.ckpt(*command, fault=fault, code=None, prefix=choose.choice([(), limited]))
        rivalry = Outcome(rival, *rival.communicate(timeout=120))
        complaint = rivalry.stderr
        rig.leave_headroom(1 << 30)
        codes = {outcome.code, rival.returncode}
        assert codes <= {0, 1, 3, 5, -9} or scenario in ("stop", "restore"), (
            outcome.stderr,
            complaint,
        )
        assert 4 not in codes, (outcome.stderr, complaint)
        for restored in (outcome, rivalry) if scenario == "restore" else ():
            # What a dead restore leaves can hold the PIDs, and then the other gets a namespace.
            if restored.code == 0 and restored.get("pid", job.pid) != job.pid:
                rig.adopt(restored["pid"], job.log, processes=2).end()

        recovered = rig.ckpt("recover", "--pid", job.pid, code=None)
        if recovered.code != 0:
            assert scenario in ("stop", "restore"), recovered.stderr
            if scenario == "restore" and rig.ckpt("inspect", self.snapshot)["id"] != before:
                job.end()  # the rival has replaced what a half-built job would need
            else:
                assert recovered.code in (3, 6), recovered.stderr
            job.reap()
            rig.restore(source=self.snapshot, prefix=limited)
        rig.ckpt("verify", self.snapshot)
        shutil.rmtree(rig.path("out/state"), ignore_errors=True)
        rig.assert_unharmed(job)

    def count_steps(self, scenario, fault):
        key = (scenario, fault["FAULT"] in KILLS)
        if key not in self.steps:
            self.steps[key] = len(self.run(scenario, fault)[1])
        return self.steps[key]


@pytest.mark.parametrize("stressed", [False, True], ids=["calm", "stressed"])
@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
@pytest.mark.long
def test_seeded_faults_never_cost_the_job(rig, tracked, stressed):
    limited = rig.limit_memory(2 << 30) if stressed else ()
    trial = Trial(rig, tracked, limited)
    rig.ckpt("copy", trial.snapshot, rig.path("spare"))
    first = int(os.environ.get("CKPT_SEED", 1))
    wanted = int(os.environ.get("CKPT_FAULTS", 24 if stressed else 48))
    fired = 0
    for seed in range(first, first + 5 * wanted):
        choose = random.Random(seed)
        scenario = SCENARIOS[seed % len(SCENARIOS)]
        fault = {"FAULT": choose.choice([*KILLS, "worker", "both", "both", "ENOSPC", "EIO"])}
        fault["FAULT_AT"] = 1 + int(choose.random() * trial.count_steps(scenario, fault))
        try:
            if stressed:
                trial.run_under_stress(scenario, fault, choose, limited)
            else:
                trial.run(scenario, fault)
        except Exception as failure:
            pytest.fail(f"CKPT_SEED={seed} ({scenario}, {fault}): {failure!r}")
        fired += rig.path("faults.log.fired").exists()
        if fired == wanted:
            break
    assert fired == wanted


@pytest.mark.parametrize("flags", [[], ["--host-mem", "30M"]], ids=["all", "some"])
def test_seeded_faults_never_cost_a_job_whose_gpu_memory_waits_in_ram(rig, flags):
    trial = Trial(rig, tracked=True, flags=flags)
    rig.leave_free(LITTLE_ROOM)
    rig.ckpt(*trial.prepare("spooled"), "--trace", rig.path("trace"))
    assert "encode beside the driver" in rig.path("trace").read_text()
    first = int(os.environ.get("CKPT_SEED", 1))
    for seed in range(first, first + int(os.environ.get("CKPT_FAULTS", 6))):
        choose = random.Random(seed)
        fault = {"FAULT": choose.choice([*KILLS, "ENOSPC"])}
        fault["FAULT_AT"] = 1 + int(choose.random() * trial.count_steps("spooled", fault))
        try:
            trial.run("spooled", fault)
        except Exception as failure:
            pytest.fail(f"CKPT_SEED={seed} ({fault}): {failure!r}")


def test_seeded_faults_never_cost_a_job_whose_memory_waits_in_forks(rig):
    trial = Trial(rig, host="36M")
    calls = trial.run("spooled", {})[1]
    # The first such read comes while the fork is still a child of the job.
    first_late = [call[0] == "pread" and call[1].endswith("/mem") for call in calls].index(True)
    first = int(os.environ.get("CKPT_SEED", 1))
    for seed in range(first, first + int(os.environ.get("CKPT_FAULTS", 6))):
        choose = random.Random(seed)
        last = first_late + 6 if seed % 2 else len(calls)
        fault = {"FAULT": choose.choice(KILLS), "FAULT_AT": choose.randint(first_late, last)}
        try:
            trial.run("spooled", fault)
            assert descendants(trial.job.pid) == trial.job.pids
        except Exception as failure:
            pytest.fail(f"CKPT_SEED={seed} ({fault}): {failure!r}")
    reads = sum(call[0] == "pread" and call[1].startswith("/proc") for call in calls)
    failing = {"FAULT": "EIO", "FAULT_PATH": "/proc", "FAULT_AT": f"pread:{reads - 20}"}
    trial.run("spooled", failing)[0].says("could not read its copy")


def test_no_half_built_process_stays_when_criu_and_the_worker_die_together(rig):
    job = rig.job(children=1)
    rig.stop(job)
    killer = rig.path("killer")
    worker = "$(cut -d' ' -f4 /proc/$PPID/stat)"
    killer.write_text(
        f"#!/bin/sh\n[ $CRTOOLS_SCRIPT_ACTION != post-restore ] || kill -9 {worker} $PPID\n"
    )
    killer.chmod(0o700)
    criu = rig.wrap_criu(f'set -- "$@" --action-script {killer}')
    rig.restore(*criu, code=1).says("worker was killed")
    job.reap()
    assert rig.restore()["pid"] == job.pid
    rig.assert_unharmed(job)


@pytest.mark.parametrize("scenario", ["stop", "spooled", "to-disk"])
def test_a_disk_error_at_any_kind_of_call_is_undone(rig, scenario):
    trial = Trial(rig)
    disk = {"FAULT": "ENOSPC", "FAULT_PATH": rig.path("out"), "FAULT_STICKY": 1}
    calls = [call[0] for call in trial.run(scenario, disk)[1]]
    assert {"pwrite", "fallocate", "ftruncate", "write", "fsync", "rename"} <= set(calls)
    for function in sorted(set(calls) - {"pread"}):
        # The number of pwrites varies; of the other calls, every one is tried.
        for number in (1, 9) if function == "pwrite" else range(1, calls.count(function) + 1):
            at = {"FAULT_AT": f"{function}:{number}"}
            # Taking a published name back needs a rename that works.
            sticky = {"FAULT_STICKY": ""} if function == "fsync" else {}
            outcome, _ = trial.run(scenario, disk | at | sticky)
            assert outcome.code == 1, at
            outcome.says("No space left on device", str(rig.path("out")))


@pytest.mark.parametrize("flags", [[], ["--stop"]])
def test_a_disk_that_really_fills_up_is_undone(rig, mount, flags):
    job = rig.job(gpu="300M")
    disk = mount("64M", ext4=True)
    rig.save(job, *flags, to=disk / "snap", code=1).says("No space left on device")
    assert os.listdir(disk) == ["lost+found"]
    rig.assert_unharmed(job)


def test_a_call_into_the_job_survives_the_tracers_death_at_every_step(rig):
    def first_suspend(fault):
        job = rig.job(gpu="4M", host="1M")
        rig.ckpt("suspend", "--pid", job.pid, "--engine", "stream", fault=fault, code=None)
        calls = [call[0] for call in rig.watched_calls()]
        rig.ckpt("recover", "--pid", job.pid)
        rig.assert_unharmed(job)
        job.end()
        return calls.count("ptrace")

    steps = first_suspend({})
    assert steps > 40
    for step in range(1, steps + 1):
        first_suspend({"FAULT": "both", "FAULT_AT": f"ptrace:{step}"})


def test_a_death_while_the_job_is_being_ended_leaves_all_of_it_or_none(rig):
    trial = Trial(rig)
    signals = [call[0] for call in trial.run("stop", {})[1]].count("signal")
    assert signals >= 4
    for number in range(1, signals + 1):
        trial.run("stop", {"FAULT": "both", "FAULT_AT": f"signal:{number}"})


def test_a_worker_that_dies_at_its_last_call_leaves_one_result(rig):
    trial = Trial(rig)
    writes = [call[0] for call in trial.run("resume", {})[1]].count("write")
    # The one before the last comes just before it prints the result, and the last just after.
    for call, is_noticed in ((writes - 1, True), (writes, False)):
        outcome, _ = trial.run("resume", {"FAULT": "worker", "FAULT_AT": f"write:{call}"})
        assert (outcome["ok"], "worker was killed" in outcome.stderr) == (True, is_noticed)


def test_a_suspend_to_disk_whose_worker_is_killed_is_undone(rig):
    job = rig.job(gpu="300M")
    fault = {"FAULT": "worker", "FAULT_AT": "pwrite:20"}
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path(), "--io", "sync", fault=fault, code=1)
    rig.assert_unharmed(job)


def test_a_dead_restore_whose_snapshot_was_replaced_goes_on_from_a_copy(rig):
    rig.save(rig.job(), to=rig.path("other"))
    job = rig.job(gpu="300M")
    rig.stop(job)
    rig.ckpt("copy", rig.path(), rig.path("spare"))
    slowly = ["--io", "sync", "--host-mem", "32M"]
    rig.restore(*slowly, fault={})
    reads = [call[0] for call in rig.watched_calls()].count("pread")
    job.end()
    rig.restore(*slowly, fault={"FAULT": "both", "FAULT_AT": f"pread:{reads - 20}"}, code=None)
    rig.ckpt("copy", rig.path("other"), rig.path(), "--force", code=3).says("in use")
    # A copy that began before the restore is not stopped by its journal.
    shutil.rmtree(rig.path())
    rig.path("other").rename(rig.path())
    rig.ckpt("recover", "--pid", job.pid, code=5).says("--from")
    rig.ckpt("recover", "--pid", job.pid, "--from", rig.path("spare"))
    rig.assert_unharmed(job)


def test_a_recover_that_is_killed_can_be_repeated(rig):
    job = rig.job(gpu="300M")
    kill = {"FAULT": "both"}
    rig.save(job, "--stop", "--io", "sync", fault=kill | {"FAULT_AT": "pwrite:20"}, code=None)
    for at in ("write:30", "write:30", "pread:50", "pread:400"):
        arguments = ["recover", "--pid", job.pid, "--io", "sync"]
        rig.ckpt(*arguments, fault=kill | {"FAULT_AT": at}, code=None)
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.parametrize("place", ["new", "replaced", "mount point"])
def test_after_a_power_loss_at_any_call_the_snapshot_is_whole_or_absent(rig, mount, place):
    job = rig.job()
    snapshot = mount("256M", ext4=True) if place == "mount point" else rig.path()
    if place != "new":
        rig.save(job, to=snapshot)
    rig.stop(job, "--force", "--io", "sync", to=snapshot, fault={})

    dispensable = (str(rig.gpu), str(rig.path("cache")))
    calls = rig.watched_calls()
    calls = [c for c in calls[: calls.index(["signal", "-"])] if c[1].startswith(str(rig.root))]
    assert_whole_or_absent([c for c in calls if not c[1].startswith(dispensable)], snapshot)


def test_many_cycles_leak_nothing(rig):
    job = rig.job(gpu="16M", host="2M")

    def cycle():
        rig.stop(job)
        rig.restore()
        shutil.rmtree(rig.path())
        status = f"/proc/{job.pid}/status"
        wait_until(lambda: process_state(job.pid) == "S", "the job to settle")
        mappings = len(Path(f"/proc/{job.pid}/maps").read_text().splitlines())
        return (
            len(os.listdir(f"/proc/{job.pid}/fd")),
            number_in(status, "Threads"),
            mappings,
            number_in(status, "RssAnon"),
        )

    cycle()
    files, threads, mappings, memory = cycle()
    for _ in range(int(os.environ.get("CKPT_CYCLES", 8))):
        now = cycle()
    assert now[:2] == (files, threads)
    assert now[2] <= mappings + 2
    assert now[3] <= memory + 8192
    rig.assert_unharmed(job)
