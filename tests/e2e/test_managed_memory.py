"""A tracked job's managed memory comes back as it was, or the job is refused and runs on."""

import json
import subprocess

import pytest

from harness import script, wait_until
from rig import BUILD, CKPT, TRACK
from tenants import Card

GLOBAL, HOST = 1, 2
NO_ADVICE = [0, -2, -2, -2, -2]
# From the driver's documentation. On a real GPU the driver's own memory is held to them too.
ANSWERS = {
    "before a context": [0, 201],
    "fill and copy": [[0, 0, 0, 0], "aaaaaaaa", "aaaaaaaa"],
    "range": [True, True],
    "start and size": [True, True],
    "context": True,
    "type, and is managed": [2, 1],
    "both at once": [2, 1],
    "no advice": NO_ADVICE,
    "advise two pages": [0, 0, 0],
    "prefetch them": 0,
    "their advice": [1, 0, 0, -2, -1],
    "with a neighbour": [NO_ADVICE, NO_ADVICE],
    "unset": [0, 0, 0],
    "each page": [[0, -2, -2, -2, -1], [1, 0, 0, -2, -1]],
    "by location": [0, 0],
    "their types and a number": [2, 1, 0],
    "a batch": [0, -1, 0],
    "wrong size": 1,
    "no such GPU": 101,
    "no such advice": 1,
    "beyond the end": 1,
    "attach": [0, 0, 1],
    "unpin it": True,
    "allocate nothing, or with other flags": [1, 1],
    "free the inside": 1,
    "free, twice": [0, 1],
}


def start(rig, *arguments, prefix=TRACK, ready=1, scope=""):
    env = rig.env | {"CKPT_MANAGED": scope}
    return rig.start([*prefix, *script("managed_jobs", *arguments)], ready, env=env)


def printed(rig, prefix, kind):
    command = [str(word) for word in (*prefix, *script("managed_jobs", kind))]
    return json.loads(subprocess.check_output(command, env=rig.env, timeout=60))


def assert_cpu_goes_on(job):
    before = len(job.lines("cpu"))
    wait_until(lambda: len(job.lines("cpu")) > before + 1, "the thread without CUDA")


def assert_refused_until_freed(rig, job, *phrases):
    for command in (["check"], ["save", "--stop", "--to", rig.path()]):
        outcome = rig.ckpt(*command, "--pid", job.pid, code=3).says(*phrases)
        assert set(outcome.ids) == {"managed-memory"}
    assert "Lock" not in rig.driver_calls()
    job.check()
    rig.ckpt("check", "--pid", job.pid)


@pytest.mark.parametrize(
    "prefix", [pytest.param([], marks=pytest.mark.gpu), TRACK], ids=["untracked", "tracked"]
)
def test_it_answers_as_the_drivers_own_does(rig, prefix):
    assert printed(rig, prefix, "answers") == ANSWERS


def test_it_is_unmapped_once_the_gpu_has_done_with_it(rig):
    assert printed(rig, TRACK, "endings") == {
        "with work queued": [0, 0, False],
        "in a global capture": [900, 900, 901, True],
        "in a relaxed capture": [0, 0, 0, False],
        "with its context": [0, False],
    }


def test_the_cpu_and_the_gpu_count_on_through_every_verb(rig):
    job = start(rig, "busy")
    for flags in ([], ["--to", rig.path("state")], ["--keep-context"], ["--engine", "driver"]):
        rig.ckpt("suspend", "--pid", job.pid, *flags)
        assert_cpu_goes_on(job)
        rig.ckpt("resume", "--pid", job.pid)
        job.check()

    toggle = [BUILD / "libexec/ckpt/bin/cuda-checkpoint", "--toggle", "--pid", str(job.pid)]
    for _ in range(2):
        subprocess.run(toggle, env=rig.env, check=True, timeout=60)
        assert_cpu_goes_on(job)
    job.check()

    assert rig.save(job, to=rig.path("parent"))["engine"] == "device"
    job.check()
    killed = {"FAULT": "both", "FAULT_AT": "pwrite:1"}
    assert rig.save(job, "--io", "sync", fault=killed, code=None).code == -9
    rig.ckpt("recover", "--pid", job.pid)
    job.check()

    rig.stop(job, "--parent", rig.path("parent"))
    job = rig.restore_copy(job)
    job.check()

    log = rig.new_log()
    target = ["--to", rig.serve("--allow-restore").url(), "--stdout", log, "--stderr", log]
    moved = rig.ckpt("migrate", "--pid", job.pid, "--precopy", "--clone", *target)
    rig.adopt(moved["pid"], log).check()


def test_any_flags_are_taken_on_request_in_a_job_that_shares_its_gpu(rig):
    card = Card(rig)
    job = start(rig, "busy", GLOBAL, prefix=[CKPT, "run", "--share", "--"], scope=" all\n")
    rig.ckpt("suspend", "--pid", job.pid, "--keep-context")
    card.wait_for(job, "parked")
    rig.save(job)
    assert_cpu_goes_on(job)
    rig.ckpt("resume", "--pid", job.pid)
    job.check()


def test_a_forked_worker_has_none_of_it_before_or_after(rig):
    job = start(rig, "forked", ready=2)
    job.check()
    rig.stop(job)
    rig.restore()
    job.check()


@pytest.mark.parametrize(
    ("flags", "scope", "ending"),
    [(GLOBAL, "", "free"), (HOST, "none", "reset"), (HOST, "yes", "free")],
)
def test_what_the_tracker_was_not_asked_to_take_is_refused(rig, flags, scope, ending):
    job = start(rig, "until_asked", flags, 1, 2, ending, scope=scope)
    assert job.log.read_text().count("must be host, all or none") == (scope == "yes")
    rig.ckpt("suspend", "--pid", job.pid, "--keep-context")
    rig.ckpt("resume", "--pid", job.pid)
    assert_refused_until_freed(rig, job, "CKPT_MANAGED=all")


@pytest.mark.simulated
@pytest.mark.parametrize("control", ["pinned-elsewhere", "fail-cuMemHostRegister"])
def test_a_driver_that_does_not_give_the_same_address_is_found_out(rig, control):
    rig.set(control, 2)
    job = start(rig, "until_asked", HOST)
    (rig.gpu / control).unlink(missing_ok=True)
    assert_refused_until_freed(rig, job, "would not pin RAM at the same address")


@pytest.mark.simulated
def test_it_does_not_take_the_ram_that_the_job_may_need(rig):
    prefix = [*rig.limit_memory(200 << 20), *TRACK]
    for count, scope in ((2, ""), (4, "all")):
        job = start(rig, "until_asked", HOST, 32, count, prefix=prefix, scope=scope)
        rig.ckpt("check", "--pid", job.pid)
        job.end()
    job = start(rig, "until_asked", HOST, 32, 4, prefix=prefix)
    assert_refused_until_freed(rig, job, "too little RAM")


@pytest.mark.simulated
def test_more_allocations_than_it_takes(rig):
    job = start(rig, "until_asked", HOST, 0, 16385)
    assert_refused_until_freed(rig, job, "16,384")


@pytest.mark.parametrize(
    ("prefix", "kind", "remedy"),
    [([], ["until_asked", HOST], "ckpt run --track"), (TRACK, ["variable"], "__managed__")],
    ids=["untracked", "variable"],
)
def test_what_only_the_driver_knows_of_is_undone(rig, prefix, kind, remedy):
    job = start(rig, *kind, prefix=prefix)
    rig.save(job, "--stop", code=1).says("managed (UVM)", remedy)
    rig.assert_unharmed(job)
