"""`suspend --keep-context`, every verb on a job that is parked, and `save` of a suspended one."""

import concurrent.futures
import os
import random
import signal
import time

import pytest

from harness import wait_until
from rig import CKPT
from tenants import MIB, Card, request

SIZE = 48


@pytest.fixture
def card(rig):
    return Card(rig, room=2048)


def park(rig, job, **options):
    return rig.ckpt("suspend", "--pid", job.pid, "--keep-context", **options)


def parked_job(card):
    job = card.tracked(SIZE)
    request(job, "ask")
    digest = request(job, "digest")
    assert park(card.rig, job)["raw_bytes"] >= SIZE * MIB
    return job, digest


def test_a_parked_job_keeps_only_its_context_and_waits_for_resume(rig, card):
    job = card.tracked(SIZE)
    kernels = 8 * MIB  # the first park loads them
    before = card.status(job)["processes"][0]["gpu_bytes"]
    digest = request(job, "digest")
    for cycle in range(2):
        park(rig, job)
        status = card.status(job)
        process = status["processes"][0]
        assert status["state"] == process["state"] == "parked"
        assert process["parked_bytes"] >= SIZE * MIB
        assert process["parked_ram_bytes"] > 0 == process["spilled_bytes"]
        assert process["gpu_bytes"] <= before + kernels - SIZE * MIB
        with concurrent.futures.ThreadPoolExecutor() as threads:
            answer = threads.submit(request, job, "digest")
            assert int(request(job, "free")) > 0
            time.sleep(0.2)
            assert not answer.done()
            rig.ckpt("resume", "--pid", job.pid)
            assert answer.result() == digest
        assert (card.status(job)["state"], card.wakes(job)) == ("running", cycle + 1)
    assert not {"Lock", "Checkpoint"} & set(rig.driver_calls())
    rig.assert_tidy()


@pytest.mark.simulated
def test_what_has_not_changed_is_not_sent_again(rig, card):
    def encoded():
        return len((rig.gpu / "encoded").read_text().split())

    job, _ = parked_job(card)
    rig.ckpt("resume", "--pid", job.pid)
    request(job, "ask")
    before = encoded()
    park(rig, job)
    assert encoded() == before + 1


@pytest.mark.simulated
def test_a_job_stays_parked_while_the_gpu_has_no_room(rig, card):
    job, digest = parked_job(card)
    rig.leave_free(8 * MIB)
    assert "gpu-full" in rig.ckpt("resume", "--pid", job.pid, code=3).says("to wake").ids
    assert card.status(job)["state"] == "parked"
    waiting = rig.spawn("resume", "--pid", job.pid, "--wait-gpu", "60s")
    rig.set("occupied", 0)
    assert waiting.wait(60) == 0
    assert request(job, "digest") == digest


def test_memory_can_be_freed_while_it_is_parked(rig, card):
    job = card.tracked(SIZE)
    assert request(job, "grow", 64) == "ok"
    digest = request(job, "digest")
    park(rig, job)
    before = card.parked(job)
    assert request(job, "shrink") == "ok"
    assert card.parked(job) == before - 64
    rig.ckpt("resume", "--pid", job.pid)
    assert request(job, "digest") == digest


def test_an_untracked_job_is_refused(rig):
    job = rig.job()
    assert "wrong-engine" in park(rig, job, code=3).says("ckpt run --track").ids
    rig.assert_unharmed(job)


def test_a_job_that_uses_io_uring_can_be_parked(rig, card):
    """CRIU refuses one, and `ckpt run` would turn it off."""
    preload = f"LD_PRELOAD={CKPT.parents[1]}/lib/ckpt/libckpt_tracker.so"
    job = rig.python("io_uring", prefix=["env", "UV_USE_IO_URING=0", preload])
    park(rig, job)
    rig.ckpt("resume", "--pid", job.pid)
    job.check()


@pytest.mark.simulated
@pytest.mark.parametrize("stop", [[], ["--stop"]])
def test_a_parked_job_is_saved_without_room_for_its_memory(rig, card, stop):
    job, digest = parked_job(card)
    rig.leave_free(24 * MIB)
    if stop:
        rig.stop(job)
    else:
        rig.save(job)
        assert card.status(job)["state"] == "parked"
        rig.set("occupied", 0)
        rig.ckpt("resume", "--pid", job.pid)
        assert request(job, "digest") == digest
        job.end()
    rig.set("occupied", 0)
    rig.restore()
    assert request(job, "digest") == digest


@pytest.mark.parametrize("verb", ["suspend", "recover", "check"])
def test_the_other_verbs_take_a_parked_job(rig, card, verb):
    job, digest = parked_job(card)
    rig.ckpt(verb, "--pid", job.pid)
    if verb != "recover":
        rig.ckpt("resume", "--pid", job.pid)
    assert request(job, "digest") == digest
    rig.assert_tidy()


def test_a_parked_job_migrates_and_is_still_parked(rig, card):
    job = rig.job(tracked=True)
    server = rig.serve("--allow-restore")
    park(rig, job)
    log = rig.new_log()
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", server.url(), "--clone", "--stdout", log)
    job.reap()
    arrived = rig.adopt(moved["pid"], log)
    assert card.status(arrived)["state"] == "parked"
    rig.ckpt("resume", "--pid", arrived.pid)
    assert card.parked(arrived) == 0
    arrived.check()


@pytest.mark.simulated
@pytest.mark.parametrize("gpus", [1, 3])
def test_ranks_are_parked_in_the_midst_of_collectives(rig, card, gpus):
    rig.set("count", gpus)
    job = rig.ranks(3, "weights", "collectives")
    for _ in range(3):
        park(rig, job)
        assert all(one["parked_bytes"] >= 16 * MIB for one in card.status(job)["processes"])
        rig.ckpt("resume", "--pid", job.pid)
        job.check()


@pytest.mark.simulated
def test_a_wrong_encoding_is_found_before_the_memory_goes(rig, card):
    job = card.tracked(SIZE)
    digest = request(job, "digest")
    rig.set("bad-encoder")
    park(rig, job, code=1)
    assert request(job, "digest") == digest


@pytest.mark.parametrize("seed", range(int(os.environ.get("CKPT_FAULTS", "4"))))
def test_resume_mends_a_killed_park_or_wake(rig, card, seed):
    choose = random.Random(seed)
    job = card.tracked(SIZE)
    digest = request(job, "digest")
    start = time.monotonic()
    park(rig, job)
    seconds = time.monotonic() - start
    for words in (["resume"], ["suspend", "--keep-context"]) * 2:
        command = rig.spawn(*words, "--pid", job.pid, start_new_session=True)
        time.sleep(choose.uniform(0, seconds))
        os.killpg(command.pid, signal.SIGKILL)
        command.communicate()
    wait_until(lambda: not rig.strays(), "the commands to end")
    rig.ckpt("resume", "--pid", job.pid)
    assert request(job, "digest") == digest


@pytest.mark.simulated
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("where", ["RAM", "a directory"])
@pytest.mark.parametrize("stop", [False, True])
def test_a_suspended_job_is_saved_while_its_gpu_is_full(rig, tracked, where, stop):
    job = rig.job(tracked, children=1)
    directory = rig.path("suspended")
    rig.ckpt("suspend", "--pid", job.pid, *["--to", directory] * (where != "RAM"))
    rig.set("occupied", 1 << 40)
    if stop:
        rig.stop(job)
    else:
        failing = rig.wrap_criu("[[ $* == *dump* || $* == *swrk* ]] && exit 1")
        assert rig.save(job, *failing, code=None).code in (1, 3)
        rig.save(job)
        assert rig.ckpt("status", "--pid", job.pid)["state"] == "suspended"
    rig.set("occupied", 0)
    if not stop:
        rig.ckpt("resume", "--pid", job.pid)
        job.check()
        job.end()
    assert not directory.exists()
    rig.restore()
    rig.assert_unharmed(job)
