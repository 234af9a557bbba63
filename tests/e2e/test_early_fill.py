"""A restore, or a migration's target, fills the GPU before a tracked job can take the memory."""

import contextlib
import json
import os
import random
import re
import signal

import pytest

from harness import descendants, wait_until
from rig import BRIEF, CKPT, TRACK, Outcome, biggest_pack, flip, kill_at_once, named, taken_early
from tenants import Card
from wire import Wire

MIB = 1 << 20
# Such a GPU is filled early from 32 MiB on, in blocks of 4 MiB, if it has 336 MiB to spare.
SMALL_GPU = 1024 * MIB

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def small_gpu(rig):
    rig.set("total", SMALL_GPU)


def stopped_job(rig, *flags, **options):
    job = rig.job(tracked=True, **{"gpu": "60M", "host": "1M"} | options)
    rig.stop(job, *flags)
    return job


def slow_criu(rig, then=":"):
    """Flags for a CRIU that starts once the worker has left the GPU, and has run `then`."""
    for earlier in rig.gpu.glob("dev/*.idle"):
        earlier.unlink()
    has_left = f"compgen -G '{rig.gpu}/dev/*.idle' >/dev/null"
    wait = f"for _ in {{1..800}}; do {has_left} && break; sleep 0.02; done"
    return rig.wrap_criu(f"if [[ $1 == restore ]]; then {wait}; {then}; fi")


def taken(outcome):
    return taken_early(outcome.stderr)


def steps_of(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    return {e["name"]: (e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"}


def count_decodes(rig):
    """From then on, `decoded` has only those of the job's own kernels."""
    return f"rm -f {rig.gpu}/decoded"


@pytest.mark.parametrize("way", ["stop", "plain save", "encrypted", "peer", "ranks"])
def test_the_job_takes_all_that_was_filled_while_criu_worked(rig, way):
    ranks = 2 if way == "ranks" else 1
    rig.set("total", ranks * SMALL_GPU)
    source = rig.serve().url("snap") if way == "peer" else rig.path()
    if way == "encrypted":
        rig.ckpt("keygen", rig.path("secret"))
        rig.env["CKPT_ENCRYPT_KEY"] = rig.path("secret")
    job = rig.job(tracked=True, gpu="60M", host="1M", children=2 * (way == "ranks"))
    if way == "plain save":
        rig.save(job)
        job.end()
    else:
        rig.stop(job, to=source)
    flags = [*slow_criu(rig, then=count_decodes(rig)), "--trace", rig.path("trace"), "--verbose"]
    assert [size > 40 for size in taken(rig.restore(*flags, source=source))] == [True] * ranks
    assert not (rig.gpu / "decoded").exists()
    steps = steps_of(rig.path("trace"))
    assert steps["leave the GPU"][1] < steps["copy to the GPU"][0]
    job.check()
    # The driver could not take a process that had kept a block.
    rig.stop(job, to=rig.path("again"))
    rig.restore(source=rig.path("again"))
    job.check()


def test_a_slow_disk_is_read_during_the_drivers_step_and_the_rest_goes_the_usual_way(rig, mount):
    disk = mount("256M", ext4=True)
    job = rig.job(tracked=True, gpu="120M", host="1M")
    rig.stop(job, to=disk / "snap")
    has_context = f"ls {rig.gpu}/dev/nvidia-mapped-* >/dev/null 2>&1"
    criu = rig.wrap_criu(f"[[ $1 != restore ]] || until {has_context}; do sleep 0.02; done")
    slow = {"FAULT_SLOW_READ_US": 100_000, "FAULT_PATH": disk}
    flags = [*criu, "--io", "sync", "--trace", rig.path("trace"), "--verbose"]
    (size,) = taken(rig.restore(*flags, source=disk / "snap", fault=slow))
    assert size > 0
    steps = steps_of(rig.path("trace"))
    assert steps["decode before the job"][0] < steps["copy to the GPU"][0]
    assert steps["leave the GPU"][1] < steps["unlock"][0]
    rig.assert_unharmed(job)


def test_each_gpu_is_filled_where_the_job_moves_to(rig):
    rig.set("count", 4)
    rig.set("occupied-1", 8 * MIB)  # for the job's second context, which the simulator leaves out
    job = rig.python("on_two_gpus", 40 * MIB, prefix=TRACK)
    rig.stop(job)
    said = rig.restore_once_filled("--gpu", "3,2", gpus=2)
    assert sorted(re.findall(r"on GPU-\S+(\d) early", said)) == ["3", "4"]
    assert taken_early(said) == [80]
    assert rig.gpus_in_use() == {2, 3}
    rig.assert_unharmed(job)


def test_a_card_with_little_more_than_the_jobs_size_will_do(rig):
    job = stopped_job(rig, gpu="300M")
    # The job has allocations of 256 MiB, and there is never room for all of it twice.
    flags = slow_criu(rig, then=f"echo {SMALL_GPU - 600 * MIB} >{rig.gpu}/occupied")
    (size,) = taken(rig.restore(*flags, "--verbose"))
    assert size > 200
    rig.assert_unharmed(job)


@pytest.mark.parametrize("spare", [24, 0], ids=["some", "none"])
def test_blocks_give_way_when_another_program_takes_the_room(rig, spare):
    job = stopped_job(rig)
    (process,) = json.loads((rig.path() / "manifest.json").read_text())["processes"]
    left = process["gpu_memory"][0]["bytes"] + (17 + spare) * MIB
    flags = slow_criu(rig, then=f"echo {SMALL_GPU - left} >{rig.gpu}/occupied")
    (size,) = taken(rig.restore(*flags, "--verbose"))
    assert size < 40
    rig.assert_unharmed(job)


def test_a_gpu_that_has_filled_up_is_refused_before_the_driver_is_asked(rig):
    job = stopped_job(rig)
    restores = rig.driver_calls().count("Restore")
    flags = slow_criu(rig, then=f"echo {SMALL_GPU - 60 * MIB} >{rig.gpu}/occupied")
    assert rig.restore(*flags, code=3)["error"]["id"] == "gpu-full"
    assert rig.driver_calls().count("Restore") == restores
    job.reap()
    rig.set("occupied", 0)
    rig.restore()
    rig.assert_unharmed(job)


def test_no_context_is_made_where_it_could_do_harm_or_no_good(rig):
    job = stopped_job(rig)
    cases = [
        ("exclusive", 1, []),
        ("occupied", SMALL_GPU - 200 * MIB, []),
        ("total", 16 << 30, []),
        ("unused", 1, ["--host-mem", "0"]),
    ]
    for control, value, flags in cases:
        rig.set(control, value)
        late = rig.wrap_criu("[[ $1 != restore ]] || sleep 0.3")
        rig.restore(*flags, *late, "--trace", rig.path("trace"))
        assert "make a context" not in steps_of(rig.path("trace")), control
        rig.assert_unharmed(job)
        job.end()
        (rig.gpu / control).unlink()
        rig.set("total", SMALL_GPU)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("fail-cuMemCreate", None),
        ("fail-cuMemHostRegister", None),
        ("fail-ckpt_decode", None),
        ("bad-decoder", None),
        (None, "fail-cuMemImportFromShareableHandle"),
        (None, "fail-cuMemMap"),
    ],
)
def test_a_failure_on_the_way_only_costs_time(rig, before, after):
    job = stopped_job(rig)
    if before:
        rig.set(before, 999)
    flags = slow_criu(rig, then=f"echo 999 >{rig.gpu}/{after}" if after else ":")
    said = rig.restore(*flags, "--verbose").stderr
    assert ("read again" if before == "bad-decoder" else "error 999") in said
    rig.assert_unharmed(job)


def test_a_damaged_chunk_is_named_and_never_reaches_the_job(rig):
    job = stopped_job(rig)
    before = job.log.read_text()
    pack = biggest_pack(rig.path())
    flip(pack, 5000)
    rig.restore(*slow_criu(rig), code=4).says(pack.name)
    assert job.log.read_text() == before
    assert rig.gpus_in_use() == set()


def test_clones_side_by_side_all_fit_where_they_would_have_before(rig):
    job = stopped_job(rig, gpu="100M")
    # Room for one to begin filling, and hardly for four to run.
    rig.set("occupied", SMALL_GPU - 560 * MIB)
    late = rig.criu_after(f"grep -q ' early' {rig.root}/said-*")
    logs = [rig.new_log() for _ in range(4)]
    said = [rig.path(f"said-{number}") for number in range(4)]
    command = ["restore", "--from", rig.path(), "--clone", "--json", "--verbose", *late]
    clones = [
        rig.spawn(
            *command, "--stdout", log, "--stderr", log, stderr=rig.enter_context(to.open("w"))
        )
        for log, to in zip(logs, said, strict=True)
    ]
    outcomes = [
        Outcome(clone, clone.communicate(timeout=120)[0], file.read_text())
        for clone, file in zip(clones, said, strict=True)
    ]
    copies = [
        rig.adopt(one["pid"], log) for one, log in zip(outcomes, logs, strict=True) if one["ok"]
    ]
    assert len(copies) == len(clones), [one.stderr for one in outcomes]
    assert any(taken(one) for one in outcomes)
    for copy in copies:
        copy.check()
    assert not job.alive()


def test_seeded_faults_in_such_a_restore_never_cost_the_job(rig):
    job = stopped_job(rig, gpu="44M")

    def run(fault):
        rig.restore(*slow_criu(rig), "--io", "sync", fault=fault, code=None)
        calls = [call[0] for call in rig.watched_calls()]
        if rig.ckpt("recover", "--pid", job.pid, code=None).code != 0:
            job.reap()
            wait_until(lambda: not rig.gpus_in_use(), "the blocks to be freed")
            rig.restore()
        rig.assert_unharmed(job)
        job.end()
        wait_until(lambda: not rig.gpus_in_use(), "the GPU to be freed")
        return calls

    calls = run({})
    first = int(os.environ.get("CKPT_SEED", 1))
    for seed in range(first, first + int(os.environ.get("CKPT_FAULTS", 8))):
        choose = random.Random(seed)
        # The reads of the fill come first, and each block is a word to the tracker.
        call = "pread" if seed % 4 == 0 else "sendmsg"
        fault = {"FAULT": choose.choice(["worker", "both", "both", "TERM"])}
        fault["FAULT_AT"] = f"{call}:{choose.randint(1, calls.count(call))}"
        try:
            run(fault)
        except Exception as failure:
            pytest.fail(f"CKPT_SEED={seed} ({fault}): {failure!r}")


def migration(rig):
    server = rig.serve("--allow-restore")
    job = rig.job(tracked=True, gpu="60M", host="1M")
    command = ["migrate", "--pid", job.pid, "--to", server.url(), "--clone", "--precopy"]
    return server, job, command


def decodes_in_the_pause(rig):
    """Flags for the source's CRIU, which starts just before the pause."""
    return rig.wrap_criu(f"[[ $1 != dump ]] || {count_decodes(rig)}")


@pytest.mark.parametrize("way", ["same GPU", "other GPU", "encrypted"])
def test_a_target_fills_its_gpu_during_the_precopy(rig, way):
    rig.set("count", 2)
    if way == "encrypted":
        rig.ckpt("keygen", rig.path("secret"))
        rig.env["CKPT_ENCRYPT_KEY"] = rig.path("secret")
    server, job, command = migration(rig)
    gpu = int(way == "other GPU")
    moved = rig.ckpt(*command, "--gpu", gpu, *decodes_in_the_pause(rig))
    assert re.search(rf"filled (\S+ MiB) of \1 on GPU-\S+{gpu + 1} early", server.log.read_text())
    decoded = rig.gpu / "decoded"
    assert len(decoded.read_text().split() if decoded.exists() else []) <= 2
    arrived = rig.adopt(moved["pid"], job.log)
    arrived.check()
    assert rig.gpus_in_use() == {gpu}
    arrived.end()
    wait_until(lambda: not rig.gpus_in_use(), "the GPU to be freed")


@pytest.mark.parametrize("obstacle", ["fail-cuMemCreate", "bad-decoder", "occupied"])
def test_a_target_that_cannot_fill_takes_the_job_all_the_same(rig, obstacle):
    _, job, command = migration(rig)
    for verb in ("suspend", "resume"):  # so that the fault meets no self-test
        rig.ckpt(verb, "--pid", job.pid)
    rig.set(obstacle, SMALL_GPU - 500 * MIB if obstacle == "occupied" else 999)
    arrived = rig.adopt(rig.ckpt(*command)["pid"], job.log)
    assert (rig.gpu / obstacle).exists() == (obstacle == "occupied")
    arrived.check()


@pytest.mark.parametrize("victim", ["source", "worker", "server"])
def test_the_targets_gpu_is_freed_when_the_migration_fails(rig, victim):
    rig.set("count", 2)
    server, job, command = migration(rig)
    held, go = rig.path("held"), rig.path("go")
    hold = f"[[ $1 != dump ]] || {{ touch {held}; until [[ -e {go} ]]; do sleep 0.02; done; }}"
    flags = ["--gpu", 1, "--peer-timeout", BRIEF, *rig.wrap_criu(hold)]
    with rig.spawn(*command, *flags) as source:
        try:
            wait_until(held.exists, "the end of the pre-copy")
            assert rig.gpus_in_use() == {0, 1}
            if victim == "server":
                server.stop(signal.SIGKILL)
            elif victim == "source":
                source.send_signal(signal.SIGINT)
            else:
                os.kill(named("ckpt", descendants(source.pid)[1:])[0], signal.SIGKILL)
        finally:
            go.touch()
        assert source.wait(60) == 1
    wait_until(lambda: rig.gpus_in_use() == {0}, "the target's GPU to be freed")
    job.check()


def test_a_try_whose_link_was_cut_leaves_its_room_to_the_next(rig):
    rig.set("count", 2)
    server = rig.serve("--allow-restore", "--insecure")
    job = rig.job(tracked=True, gpu="60M", host="1M")
    command = ["migrate", "--pid", job.pid, "--clone", "--insecure", "--gpu", 1]

    def cut_after_the_fill(verb, is_reply, _frame):
        if (verb, is_reply) == ("fill", True):
            wire.is_up = False
            wire.cut()

    with contextlib.closing(Wire(server.port, cut_after_the_fill)) as wire:
        rig.ckpt(*command, "--to", wire.url, "--precopy", "--peer-timeout", BRIEF, code=1)
    assert rig.gpus_in_use() == {0, 1}
    # Room for the job, but not for those blocks too.
    rig.set("occupied-1", SMALL_GPU - 130 * MIB)
    rig.adopt(rig.ckpt(*command, "--to", server.url())["pid"], job.log).check()


@pytest.mark.parametrize("victim", ["filler", "restorer"])
def test_a_death_at_the_target_frees_the_blocks_and_spares_the_job(rig, victim):
    rig.set("count", 2)
    held, go = rig.path("held"), rig.path("go")
    # Without its filler the migration goes on, and its restore would soon make new blocks.
    step = "dump" if victim == "filler" else "restore"
    hold = f"[[ $1 != {step} ]] || {{ touch {held}; until [[ -e {go} ]]; do sleep 0.02; done; }}"
    criu = rig.wrap_criu(hold)
    server = rig.serve("--allow-restore", "--io", "sync", *criu)
    job = rig.job(tracked=True, gpu="60M", host="1M")
    for verb in ("suspend", "resume"):  # so that no self-test is held
        rig.ckpt(verb, "--pid", job.pid)
    command = ["migrate", "--pid", job.pid, "--to", server.url(), "--clone", "--precopy"]
    with rig.driver_held_in("ckpt_decode") if victim == "filler" else contextlib.nullcontext():
        source = rig.spawn(*command, "--gpu", 1, "--json", *criu)
        wait_until(lambda: 1 in rig.gpus_in_use(), "the fill")
        if victim == "restorer":
            wait_until(held.exists, "the target's restore")
        victims = named("ckpt", descendants(server.process.pid)[1:])
        assert victims
        kill_at_once(victims)
    wait_until(lambda: 1 not in rig.gpus_in_use(), "the blocks to be freed")
    go.touch()
    moved = Outcome(source, *source.communicate(timeout=120))
    assert moved["ok"] == (victim == "filler"), moved.stderr
    (rig.adopt(moved["pid"], job.log) if moved["ok"] else job).check()


@pytest.mark.parametrize("kind", ["woken", "parked", "sharing"])
def test_a_job_that_parks_is_filled_for_only_while_its_room_is_its_own(rig, kind):
    card = Card(rig)
    rig.set("total", SMALL_GPU)
    run = [CKPT, "run", "--share", "--"] if kind == "sharing" else TRACK
    job = rig.start([*run, *rig.sample_command(gpu="60M", host="1M")])
    if kind != "sharing":
        rig.ckpt("suspend", "--pid", job.pid, "--keep-context")
    if kind == "woken":
        rig.ckpt("resume", "--pid", job.pid)

    server = rig.serve("--allow-restore", "--verbose")
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", server.url(), "--clone", "--precopy")
    job.reap()
    job = rig.adopt(moved["pid"], job.log)
    assert (card.status(job)["state"] == "parked") == (kind == "parked")
    assert ("early" in server.log.read_text()) == (kind == "woken")
    rig.stop(job)
    flags = ["--clone", "--pidfile", rig.path("pid"), "--stdout", job.log, "--stderr", job.log]
    said = rig.restore_once_filled(*flags, gpus=int(kind == "woken"))
    job = rig.adopt(int(rig.path("pid").read_text()), job.log)
    assert (sum(taken_early(said)) > 40) == ("early" in said) == (kind == "woken")
    job.check()


def test_what_changes_after_the_fill_comes_the_usual_way(rig):
    server = rig.serve("--allow-restore")
    job = rig.python("changing", 60 * MIB, rig.path("change"), prefix=TRACK)
    change = f"touch {rig.path('change')}; while [[ -e {rig.path('change')} ]]; do sleep 0.02; done"
    criu = rig.wrap_criu(f"[[ $1 != dump ]] || {{ {count_decodes(rig)}; {change}; }}")
    moved = rig.ckpt(
        "migrate", "--pid", job.pid, "--to", server.url(), "--clone", "--precopy", *criu
    )
    assert "filled 60.0 MiB" in server.log.read_text()
    assert len((rig.gpu / "decoded").read_text().split()) == 3
    rig.adopt(moved["pid"], job.log).check()
