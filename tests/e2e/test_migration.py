"""Promise: whatever befalls a migration, exactly one copy runs afterwards, and never two at once.

CKPT_EVERY_MESSAGE=1 tries every fault at every message, and not a sample of them.
"""

import contextlib
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from cgroups import after, hierarchy, without_cgroups
from harness import PATIENCE, descendants, memory_job, process_state, script, wait_until
from network import two_nodes
from power_loss import assert_whole_or_absent
from rig import BRIEF, KERNEL, TRACK, files_in, named
from wire import Wire

pytestmark = pytest.mark.job_size("small")

EVERY = bool(os.environ.get("CKPT_EVERY_MESSAGE"))
FAULTS = ["blip", "cut", "server", "worker", "client"]
# For a trial that is judged by whichever way it ends, even if the source gives up before the fault.
HASTY = "100ms"


def copies():
    """The top process of each copy of the sample job that we have started."""
    found = []
    for pid in named("sample_job", descendants(os.getpid())):
        if process_state(pid) != "Z" and len(descendants(pid)) > 1:
            found.append(pid)
    return found


def assert_one_survivor(rig, job):
    """Both copies write to one log, so any overlap shows as a beat that comes twice."""
    running = [pid for pid in copies() if process_state(pid) != "T"]
    assert len(running) == 1
    survivor = rig.adopt(running[0], job.log, 2)
    survivor.check()
    for pid in job.pids:
        beats = [int(row[2]) for row in job.lines("beat") if int(row[0]) == pid]
        assert beats == list(range(1, len(beats) + 1))
    return survivor


def migrate(rig, job, url, *arguments, **options):
    return rig.ckpt("migrate", "--pid", job.pid, "--to", url, *arguments, **options)


@pytest.mark.parametrize("flags", [[], ["--precopy"]])
@pytest.mark.job_size("usual")
def test_a_job_moves_between_two_nodes_and_outlives_the_server(rig, flags):
    here, there = rig.enter_context(two_nodes("10gbit"))
    traced = ["--trace", rig.path("trace")]
    server = rig.serve("--allow-restore", *traced, host=there.address, prefix=there.prefix)
    job = rig.start([*here.prefix, *rig.sample_command(children=1)], ready=2)
    rig.ckpt("check", "--pid", job.pid, "--to", server.url(), prefix=here.prefix)
    moved = migrate(
        rig, job, server.url(), "--pidfile", rig.path("pid"), *flags, prefix=here.prefix
    )
    assert not job.alive()
    assert os.listdir(server.directory) == [".ckpt-serve"]
    assert server.stop() == 0
    survivor = assert_one_survivor(rig, job)
    assert moved["pid"] == survivor.pid == int(rig.path("pid").read_text())
    assert Path(f"/proc/{survivor.pid}/ns/net").samefile(f"/run/netns/{there.name}")
    assert 0 < moved["paused_seconds"] < moved["seconds"]
    assert ["criu_restore" in file.read_text() for file in rig.root.glob("trace.*")] == [True]
    assert (moved["reused_bytes"] > 30 << 20) == bool(flags)
    survivor.end()
    rig.assert_tidy()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("obstacle", "phrase"),
    [
        ("driver", "Newfangled"),
        ("name", "Newfangled"),
        ("occupied", "GPU memory free"),
        ("space", "free, and the job holds"),
        ("file", "which is missing"),
        ("permission", "--allow-restore"),
        ("address", "--clone"),
    ],
)
@pytest.mark.job_size("usual")
def test_the_destination_is_checked_before_the_pause(rig, mount, obstacle, phrase):
    gpu = rig.path("other gpu")
    gpu.mkdir()
    (gpu / "first-uuid").write_text("9")
    (gpu / obstacle).write_text(str(1 << 40) if obstacle == "occupied" else "Newfangled")
    program = rig.path("programs") / "sample_job"
    program.parent.mkdir()
    shutil.copy(rig.sample_command()[0], program)
    hide = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs none {program.parent}; exec "$@"',
        "-",
    ]
    server = rig.serve(
        *["--allow-restore"] * (obstacle != "permission"),
        env={"SIM_GPU_DIR": gpu},
        prefix=hide * (obstacle == "file"),
        directory=mount("4M") / "store" if obstacle == "space" else None,
    )
    job = rig.start([program, *rig.sample_command()[1:]])
    flags = ["--clone"] * (obstacle != "address")
    migrate(rig, job, server.url(), *flags, code=3).says(phrase, server.url()[:-1])
    rig.ckpt("check", "--pid", job.pid, "--to", server.url(), *flags, code=3).says(phrase)
    assert "Lock" not in rig.driver_calls()


@pytest.mark.simulated
def test_a_restore_that_fails_at_the_target_is_undone(rig):
    server = rig.serve("--allow-restore")
    job = rig.job(children=1)
    rig.set("fail-Restore", 999)
    migrate(rig, job, server.url(), "--clone", "--engine", "stream", code=1).says("Restore")
    assert copies() == [assert_one_survivor(rig, job).pid] == [job.pid]
    assert os.listdir(server.directory) == [".ckpt-serve"]


class Trial:
    """One migration, with a fault at one of its messages."""

    def __init__(
        self, rig, server, fault=None, at=None, live=False, prefix=(), gpu="6M", patience=BRIEF
    ):
        """`live` is for a tracked job with --precopy. `patience` is for a peer that stays away."""
        self.rig, self.server, self.fault, self.at = rig, server, fault, at
        self.messages = []
        command = rig.sample_command(gpu=gpu, host="1M", children=1)
        self.job = rig.start([*prefix, *TRACK * live, *command], ready=2)
        self.wire = Wire(server.port, self.meddle)
        rig.callback(self.wire.close)
        rig.callback(self.end)
        self.client = rig.spawn(
            *("migrate", "--pid", self.job.pid, "--to", self.wire.url, "--clone", "--insecure"),
            *("--peer-timeout", patience if fault in ("cut", "server") else "60s"),
            *["--precopy"] * live,
            prefix=prefix,
        )
        self.errors = self.client.communicate(timeout=PATIENCE)[1]

    def meddle(self, verb, is_reply, _frame):
        count = sum(message[:2] == (verb, is_reply) for message in self.messages)
        self.messages.append((verb, is_reply, count))
        if self.messages[-1] != self.at:
            return
        if self.fault == "server":
            self.server.stop(signal.SIGKILL)
        if self.fault in ("worker", "client"):
            foreground, worker = descendants(self.client.pid)[:2]
            for pid in [foreground, worker] if self.fault == "client" else [worker]:
                os.kill(pid, signal.SIGKILL)
        self.wire.is_up = self.fault != "cut"
        self.wire.cut()

    def mend(self):
        self.wire.is_up = True
        if self.server.process.poll() is not None:
            self.server.start()

    def judge(self):
        code = self.client.returncode
        assert code in ((0,) if self.fault in (None, "blip") else (0, 1, 3, 7, -9)), self.errors
        if code == 7:
            assert [process_state(pid) for pid in self.job.pids] == ["T", "T"]
        if code in (0, 1, 3):
            assert (assert_one_survivor(self.rig, self.job).pid != self.job.pid) == (code == 0)
        self.mend()
        if self.job.alive():
            self.rig.ckpt("recover", "--pid", self.job.pid)
        assert_one_survivor(self.rig, self.job)
        self.end()

    def end(self):
        for pid in copies():
            self.rig.adopt(pid, self.job.log, 2).end()
        self.job.end()


@pytest.mark.simulated
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("live", [False, True])
def test_one_copy_survives_a_fault_at_any_message(rig, fault, live):
    server = rig.serve("--allow-restore", "--insecure")
    plain = Trial(rig, server, live=live)
    plain.judge()
    points = plain.messages
    if not EVERY:
        early = [point for point in points[:-6] if point[2] == 0]
        puts = [point for point in points if point[:2] == ("put", False)]
        late = puts[len(puts) // 2 :: len(puts) // 3] if live else points[-6:]
        points = early[FAULTS.index(fault) :: 4] + late
    for point in points:
        try:
            Trial(rig, server, fault, point, live, patience=HASTY).judge()
        except Exception as failure:
            pytest.fail(f"{fault} at {point}: {failure!r}")


@pytest.mark.simulated
def test_seeded_faults_once_the_target_has_filled_its_gpu_leave_one_copy(rig):
    rig.set("total", 2 << 30)
    server = rig.serve("--allow-restore", "--insecure")
    plain = Trial(rig, server, live=True, gpu="76M")
    plain.judge()
    assert re.search(r"filled \S+ MiB of", server.log.read_text())
    later = plain.messages[plain.messages.index(("fill", False, 0)) :]
    points = [point for point in later if point[2] == 0]
    first = int(os.environ.get("CKPT_SEED", 1))
    for seed in range(first, first + int(os.environ.get("CKPT_FAULTS", len(FAULTS)))):
        fault, point = FAULTS[seed % len(FAULTS)], random.Random(seed).choice(points)
        try:
            Trial(rig, server, fault, point, live=True, gpu="76M", patience=HASTY).judge()
        except Exception as failure:
            pytest.fail(f"CKPT_SEED={seed} ({fault} at {point}): {failure!r}")
    assert server.stop() == 0
    wait_until(lambda: not rig.gpus_in_use(), "the blocks to be freed")


@pytest.mark.simulated
@pytest.mark.parametrize("operator_at", ["source", "target"])
def test_in_doubt_both_stay_frozen_until_an_operator_chooses(rig, operator_at):
    server = rig.serve("--allow-restore", "--insecure")
    trial = Trial(rig, server, "cut", ("decide", False, 0))
    source = trial.job.pid
    (target,) = set(copies()) - {source}
    at_target = {"env": server.env}
    assert trial.client.returncode == 7
    assert rig.ckpt("status", "--pid", source)["state"] == "leaving"
    assert rig.ckpt("status", "--pid", target, **at_target)["state"] == "arriving"
    rig.ckpt("recover", "--pid", source, "--peer-timeout", "0", code=7).says("--force")
    rig.ckpt("recover", "--pid", target, **at_target, code=7).says("--force")
    assert [process_state(pid) for pid in copies()] == ["T", "T"]
    if operator_at == "source":
        rig.ckpt("recover", "--pid", source, "--force")
        assert assert_one_survivor(rig, trial.job).pid == source
        # The server gives up on its copy after a while.
        os.utime(next(server.directory.glob(".ckpt-serve/migrations/*")), (0, 0))
        wait_until(lambda: copies() == [source], "the frozen copy to end")
    else:
        rig.ckpt("recover", "--pid", target, "--force", **at_target)
        trial.mend()
        assert rig.ckpt("recover", "--pid", source)["pid"] == target
        assert copies() == [assert_one_survivor(rig, trial.job).pid] == [target]


@pytest.mark.simulated
@pytest.mark.parametrize("version", [1, 2])
def test_sigcont_runs_neither_copy_of_a_job_in_doubt(rig, version):
    prefix = after(rig, f"umount {hierarchy(2)}") if version == 1 and hierarchy(1) else []
    server = rig.serve("--allow-restore", "--insecure", prefix=prefix)
    trial = Trial(rig, server, "cut", ("decide", False, 0), prefix=prefix)
    assert trial.client.returncode == 7
    written = trial.job.log.read_text()
    for pid in copies():
        for member in descendants(pid):
            os.kill(member, signal.SIGCONT)
    time.sleep(0.5)
    assert trial.job.log.read_text() == written
    trial.mend()
    moved = rig.ckpt("recover", "--pid", trial.job.pid, prefix=prefix)
    assert copies() == [assert_one_survivor(rig, trial.job).pid] == [moved["pid"]]
    assert "ckpt-frozen" not in Path(f"/proc/{moved['pid']}/cgroup").read_text()


def test_a_migration_without_a_freezer_is_refused(rig):
    server, job = rig.serve("--allow-restore", prefix=without_cgroups(rig)), rig.job()
    migrate(rig, job, server.url(), "--clone", code=3).says("SIGCONT", "--allow no-cgroups")
    moved = migrate(rig, job, server.url(), "--clone", "--allow", "no-cgroups")
    rig.adopt(moved["pid"], job.log).check()


@pytest.mark.simulated
@pytest.mark.parametrize("victim", ["restorer", "copy"])
def test_a_death_at_the_target_while_it_restores_leaves_the_source_running(rig, victim):
    server = rig.serve("--allow-restore")
    job = rig.job(children=1)
    arguments = ["--to", server.url(), "--clone", "--engine", "stream"]
    with rig.driver_held_in("Restore"):
        migrating = rig.spawn("migrate", "--pid", job.pid, *arguments)
        wait_until(lambda: "Restore" in rig.driver_calls(), "the target to fill the GPU")
        restorer = descendants(server.process.pid)[1:3]
        for pid in restorer if victim == "restorer" else set(copies()) - {job.pid}:
            os.kill(pid, signal.SIGKILL)
    assert migrating.wait(60) == 1
    assert copies() == [assert_one_survivor(rig, job).pid] == [job.pid]


def test_a_precopy_that_is_gone_only_costs_time(rig):
    server = rig.serve("--allow-restore", "--insecure")
    job = rig.job(children=1)

    def lose_the_precopy(verb, is_reply, _frame):
        if verb == "commit" and is_reply:
            for precopy in server.directory.glob("*-precopy"):
                shutil.rmtree(precopy)

    with contextlib.closing(Wire(server.port, lose_the_precopy)) as wire:
        moved = migrate(rig, job, wire.url, "--clone", "--insecure", "--precopy")
    assert moved["shared_bytes"] == 0
    assert assert_one_survivor(rig, job).pid == moved["pid"]


@pytest.mark.skipif(KERNEL < (6, 7), reason="CRIU itself reads an entry for every address there")
def test_a_precopy_finds_the_pages_in_a_vast_address_space(rig):
    """It has more windows than a snapshot can have chunks, so trying each would not get there."""
    server = rig.serve("--allow-restore")
    job = rig.start(script("memory_jobs", "sparse", 48))
    moved = migrate(rig, job, server.url(), "--clone", "--precopy")
    assert moved["reused_bytes"] >= 64 << 20
    job.reap()
    rig.adopt(moved["pid"], job.log).check()


@pytest.mark.job_size("usual")
def test_a_server_stuck_on_its_disk_and_a_lost_key_do_not_keep_the_job_paused(rig):
    slow = {"FAULT_SLOW_US": 60_000_000, "FAULT_PATH": rig.root}
    server = rig.serve("--allow-restore", "--io", "sync", "--host-mem", "1M", fault=slow)
    job = rig.job(children=1)
    migrating = rig.spawn("migrate", "--pid", job.pid, "--to", server.url(), "--clone")
    wait_until(lambda: files_in(server.directory, ".ckpt-partial-*/*.pack"), "the first record")
    rig.path("key").unlink()
    migrating.send_signal(signal.SIGINT)
    assert migrating.wait(30) == 1
    assert assert_one_survivor(rig, job).pid == job.pid


@pytest.mark.simulated
def test_the_peers_snapshot_stays_if_the_source_does_not_come_back(rig):
    server = rig.serve("--allow-restore", "--insecure")
    job = rig.job()

    def spoil(verb, is_reply, _frame):
        if verb in ("prepare", "decide") and not is_reply:
            rig.set("fail-Restore", 2)

    with contextlib.closing(Wire(server.port, spoil)) as wire:
        migrate(rig, job, wire.url, "--clone", "--insecure", code=6)
    job.end()
    rig.restore(source=moved_to_disk(server))
    job.check()


def moved_to_disk(server):
    wait_until(lambda: not os.listdir(server.spool), "the snapshot to leave memory")
    (snapshot,) = server.directory.glob("migration-*")
    return snapshot


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.job_size("usual")
def test_an_arriving_job_waits_for_the_disk_only_if_memory_is_short(rig, room):
    server = rig.serve("--allow-restore", "--insecure", *([] if room else ["--host-mem", "1M"]))
    job = rig.job(children=1)
    seen = []

    def look(verb, is_reply, _frame):
        if verb == "prepare" and not is_reply:
            seen.extend(bool(list(p.glob("*/*.pack"))) for p in (server.spool, server.directory))

    with contextlib.closing(Wire(server.port, look)) as wire:
        moved = migrate(rig, job, wire.url, "--clone", "--insecure")
    assert seen == [room, not room]
    assert assert_one_survivor(rig, job).pid == moved["pid"]
    assert os.listdir(server.spool) == []


@pytest.mark.simulated
def test_a_target_needs_ram_for_a_jobs_gpu_memory_only_once(rig):
    server = rig.serve("--allow-restore", "--insecure", prefix=rig.limit_memory(850 << 20))
    job = rig.job(gpu="400M")
    seen = []

    def look(verb, is_reply, _frame):
        if verb == "prepare" and not is_reply:
            seen.extend(server.spool.glob("*/*.pack"))

    with contextlib.closing(Wire(server.port, look)) as wire:
        moved = migrate(rig, job, wire.url, "--clone", "--insecure")
    rig.adopt(moved["pid"], job.log).check()
    assert seen


@pytest.mark.simulated
@pytest.mark.parametrize("restart", [False, True])
def test_an_arrival_that_is_left_in_memory_becomes_durable(rig, restart):
    server = rig.serve("--allow-restore", "--insecure", "--io", "sync", fault={})
    if restart:
        trial = Trial(rig, server, "server", ("prepare", False, 0), live=True)
        trial.mend()
    else:
        trial = Trial(rig, server, "cut", ("decide", False, 0), live=True)
    snapshot = moved_to_disk(server)
    calls = [call for call in rig.watched_calls() if call[1].startswith(str(server.directory))]
    assert_whole_or_absent([call for call in calls if ".ckpt-serve" not in call[1]], snapshot)
    trial.end()
    rig.restore_copy(trial.job, source=snapshot).check()


@pytest.mark.parametrize("tracked", [False, True])
def test_a_precopy_runs_beside_the_job_and_misses_no_change(rig, tracked):
    server = rig.serve("--allow-restore", "--insecure")
    job = rig.job(True, gpu="120M") if tracked else rig.start(memory_job(120))
    sent = {"running": 0, "paused": 0}
    changes = []

    def watch(verb, is_reply, frame):
        if verb != "put" or is_reply:
            return
        is_paused = "Lock" in rig.driver_calls() if tracked else process_state(job.pid) == "t"
        sent["paused" if is_paused else "running"] += len(frame)
        if not tracked and not changes and sent["running"] > 30 << 20:
            changes.append(job.change())

    # The self-test locks a process too.
    for verb in ("suspend", "resume") * tracked:
        rig.ckpt(verb, "--pid", job.pid)
    (rig.gpu / "calls").unlink(missing_ok=True)
    with contextlib.closing(Wire(server.port, watch)) as wire:
        moved = migrate(rig, job, wire.url, "--clone", "--insecure", "--precopy")
    assert moved["precopy_paused_seconds"] == 0
    assert tracked or changes
    assert sent["paused"] < 0.2 * sent["running"]
    job.reap()
    rig.adopt(moved["pid"], job.log).check()
