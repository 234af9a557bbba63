"""`ckpt run --share`: jobs that take GPU memory from each other."""

import concurrent.futures
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from harness import descendants, process_state, script, wait_until
from rig import CKPT, REAL_GPU
from tenants import MIB, NOBODY, Card, arbiters_of, as_user, request

FOREVER = 10**9


@pytest.fixture
def card(rig):
    if not REAL_GPU:
        rig.put_gpu_in_ram()
    return Card(rig)


def advances(job):
    before = int(request(job, "steps"))
    wait_until(lambda: int(request(job, "steps")) > before, "a step", 90)


@pytest.mark.simulated
def test_jobs_that_fit_run_together_and_each_is_told_the_card_is_free(rig, card):
    first = card.start(64)
    alone = int(request(first, "free"))
    second = card.start(64)
    for job in (first, second):
        request(job, "ask")
        assert (card.status(job)["state"], card.parked(job), card.wakes(job)) == ("running", 0, 0)
    # While the arbiter is slow to answer, a job is told what it was told before.
    wait_until(lambda: int(request(first, "free")) < alone, "word of the other")
    # All that it loses is what the other cannot park.
    assert alone - 64 * MIB < int(request(first, "free")) < alone


@pytest.mark.simulated
def test_only_the_shortfall_is_taken_and_from_the_longest_idle(rig):
    card = Card(rig, room=448)
    oldest, newer = card.start(160), card.start(160)
    digest = request(oldest, "digest")
    time.sleep(0.2)
    request(newer, "ask")
    third = card.start(160)
    assert 0 < card.parked(oldest) <= 96
    assert card.parked(newer) == card.parked(third) == 0
    assert request(oldest, "digest") == digest
    assert card.parked(oldest) == card.parked(third) == 0 < card.parked(newer)


@pytest.mark.simulated
def test_questions_do_not_wake_a_job_and_wakes_are_shown_and_counted(rig, card):
    first, second = card.start(192), card.start(192)
    free = int(request(first, "free"))
    assert (card.status(first)["state"], card.wakes(first)) == ("parked", 0)
    table = rig.spawn("status").communicate()[0]
    assert f"Job {first.pid} is parked, with" in table
    assert f"Job {second.pid} is running" in table

    request(first, "ask")
    assert (card.status(second)["state"], card.wakes(first)) == ("parked", 1)
    assert abs(int(request(first, "free")) - free) <= 32 * MIB
    metrics = card.directory / "metrics.prom"
    wait_until(metrics.exists, "the metrics")
    wait_until(lambda: 'ckpt_wake_seconds_count{uid="0"} 1' in metrics.read_text(), "a count")


@pytest.mark.simulated
def test_what_can_never_fit_is_out_of_memory_and_parks_nobody(rig, card):
    first, second = card.start(64), card.start(64)
    assert request(second, "grow", 400) == "error 2"
    assert card.parked(first) == 0
    assert request(second, "grow", 200) == "ok"
    assert card.parked(first) > 0


@pytest.mark.simulated
def test_busy_jobs_take_turns(rig, card):
    jobs = [card.start(192, steps=FOREVER) for _ in range(2)]
    for job in jobs * 2:
        advances(job)
    assert all(card.wakes(job) >= 1 for job in jobs)


@pytest.mark.simulated
def test_a_higher_priority_keeps_the_gpu_until_it_has_finished(rig, card):
    low = card.start(192, "--priority", "-1", steps=FOREVER)
    high = card.start(192, steps=FOREVER)
    card.wait_for(low, "waiting")
    for _ in range(100):
        advances(high)
    assert card.wakes(low) == card.wakes(high) == 0
    high.end()
    advances(low)


def test_an_idle_job_is_parked_when_it_has_asked_for_that(rig, card):
    job = card.start(64, "--idle", "300ms")
    digest = request(job, "digest")
    wait_until(lambda: card.parked(job) >= 64, "the job to be parked")
    assert request(job, "digest") == digest


@pytest.mark.parametrize("ram", [0, 4])
def test_state_beyond_the_host_memory_is_spilled_to_files_without_names(rig, card, ram):
    spill = rig.path("spill dir")
    job = card.start(128, "--idle", "300ms", "--host-mem", f"{ram}M", "--spill", spill)
    for _ in range(2):
        request(job, "ask")
        digest = request(job, "digest")
        wait_until(lambda: card.parked(job) >= 128, "the job to be parked")
        process = card.status(job)["processes"][0]
        assert process["parked_ram_bytes"] == ram * MIB
        assert process["spilled_bytes"] >= (16 - ram) * MIB
        assert list(spill.iterdir()) == []
        assert request(job, "digest") == digest

    wait_until(lambda: card.parked(job) >= 128, "the job to be parked")
    rig.stop(job)
    rig.restore()
    assert request(job, "digest") == digest


@pytest.mark.simulated
def test_a_job_whose_spill_is_full_keeps_its_memory(rig, card, mount):
    first = card.start(192, "--host-mem", "0", "--spill", mount("2M"))
    digest = request(first, "digest")
    second = card.start(32)
    assert request(second, "grow", 200) == "error 2"
    assert request(first, "digest") == digest
    rig.ckpt("suspend", "--pid", first.pid, "--keep-context", code=1).says("No space left")
    assert request(first, "digest") == digest


@pytest.mark.simulated
def test_a_stopped_job_gives_way_and_stays_stopped(rig, card):
    first = card.start(192, steps=FOREVER)
    os.kill(first.pid, signal.SIGSTOP)
    request(card.start(192), "ask")
    wait_until(lambda: process_state(first.pid) == "T", "the job to be stopped again")
    os.kill(first.pid, signal.SIGCONT)
    advances(first)


@pytest.mark.simulated
@pytest.mark.parametrize("verbs", ["save --stop and restore", "suspend and resume"])
def test_a_job_comes_back_to_a_gpu_that_another_has_filled(rig, card, verbs):
    first = card.start(192)
    digest = request(first, "digest")
    request(first, "retitle")
    rig.stop(first) if "save" in verbs else rig.ckpt("suspend", "--pid", first.pid)
    second = card.start(256)
    others = request(second, "digest")
    rig.restore() if "save" in verbs else rig.ckpt("resume", "--pid", first.pid)
    for _ in range(2):
        assert request(first, "digest") == digest
        assert request(second, "digest") == others


@pytest.mark.simulated
def test_ranks_on_several_gpus_leave_and_come_back_together(rig):
    card = Card(rig, room=64)
    rig.set("count", 3)
    job = rig.ranks(3, "weights", "collectives", prefix=[CKPT, "run", "--share", "--"])
    server = card.start(8, "--priority", "1")
    time.sleep(0.5)  # for the ranks to say what they have lent
    assert request(server, "grow", int(request(server, "free")) // MIB - 2) == "ok"
    job.check()
    assert all(process["wakes"] >= 1 for process in card.status(job)["processes"])
    request(server, "ask")
    job.check()


@pytest.mark.simulated
def test_no_neighbour_allocates_while_the_driver_restores_a_job(rig, card):
    """The driver would lose the job if that took its room."""
    first, second = card.start(8), card.start(8)
    rig.ckpt("suspend", "--pid", first.pid)
    rig.set("copy-delay-us", 200_000)
    resume = rig.spawn("resume", "--pid", first.pid)
    wait_until(lambda: "Restore" in rig.driver_calls(), "the driver's restore")
    assert request(second, "grow", 8) == "ok"
    assert "Unlock" in rig.driver_calls()[rig.driver_calls().index("Restore") :]
    assert resume.wait(60) == 0


@pytest.mark.simulated
def test_memory_that_was_made_before_it_was_mapped_can_be_parked(rig, card):
    first, second = card.start(192), card.start(8)
    digest = request(first, "digest")
    assert request(second, "expand", 208) == "ok"
    assert request(first, "digest") == digest


@pytest.mark.simulated
def test_a_job_that_has_taken_all_that_it_may_still_wakes_beside_a_later_one(rig):
    card = Card(rig, room=1920)
    first = card.start(8)
    assert request(first, "grow", int(request(first, "free")) // MIB) == "ok"
    assert request(first, "grow", 8) == "error 2"
    digest = request(first, "digest")
    request(card.start(128), "ask")
    assert card.parked(first) > 0
    assert request(first, "digest") == digest


@pytest.mark.simulated
def test_a_server_that_plans_by_the_size_of_the_gpu_can_go_beyond_its_plan(rig):
    """vLLM plans for 92%, and takes 3% more at its first long prompt."""
    server = Card(rig, room=1920).start(8)
    total = int(request(server, "total")) // MIB
    for percent in (92, 3):
        assert request(server, "grow", total * percent // 100) == "ok"


@pytest.mark.simulated
def test_a_job_that_cannot_wake_says_why(rig, card):
    job = card.start(128, "--idle", "200ms")
    wait_until(lambda: card.parked(job) >= 128, "the job to be parked")
    rig.leave_free(32 * MIB)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        answer = threads.submit(request, job, "ask")
        wait_until(lambda: "see nvidia-smi" in job.log.read_text(), "a message")
        rig.set("occupied", 0)
        assert answer.result()


@pytest.mark.simulated
def test_a_job_that_runs_out_of_memory_within_a_capture_goes_first(rig, card):
    first, second = card.start(128), card.start(128)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        captured = threads.submit(request, first, "capture", 128, rig.path("go"))
        wait_until(lambda: first.lines("capturing"), "the capture")
        grown = threads.submit(request, second, "grow", 128)
        card.wait_for(second, "waiting")
        rig.path("go").touch()
        assert captured.result() == grown.result() == "ok"


def test_a_job_wakes_although_its_arbiter_is_stopped(rig, card):
    job = card.start(64, "--idle", "300ms")
    digest = request(job, "digest")
    wait_until(lambda: card.parked(job) >= 64, "the job to be parked")
    for pid in arbiters_of(card.directory):
        os.kill(pid, signal.SIGSTOP)
    assert request(job, "digest") == digest


def test_the_arbiter_is_not_saved_with_a_job_that_adopts_orphans(rig, card):
    adopt = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1)\n"
    adopt += "os.execv(sys.argv[1], sys.argv[1:])"
    first = card.start(64, prefix=[sys.executable, "-c", adopt])
    digest = request(first, "digest")
    assert set(arbiters_of(card.directory)) < set(descendants(first.pid))
    rig.stop(first)
    second = card.start(64)
    rig.restore()
    assert request(first, "digest") == digest
    assert request(second, "ask")


def test_the_arbiter_ends_after_the_last_job_and_holds_nothing_of_it(rig, card):
    done = subprocess.run(
        [CKPT, "run", "--share", "--", "echo", "a b"], env=rig.env, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"a b\n", b"")
    wait_until(lambda: not arbiters_of(card.directory), "the arbiter to end")
    rig.assert_tidy()


@pytest.mark.parametrize(
    ("options", "code", "phrase"),
    [
        (["--priority", "1"], 2, "--share"),
        (["--share", "--priority", "high"], 2, "whole number"),
        (["--share", "--idle", "0s"], 2, "above 0"),
        (["--share", "--spill", "/proc/version"], 3, "/proc/version"),
    ],
)
def test_bad_options_are_refused(rig, card, options, code, phrase):
    done = subprocess.run(
        [CKPT, "run", *options, "--", "true"], env=rig.env, capture_output=True, text=True
    )
    assert done.returncode == code
    assert phrase in done.stderr


def test_a_directory_that_others_can_write_to_is_refused(rig, card):
    card.directory.mkdir()
    card.directory.chmod(0o777)
    done = subprocess.run([CKPT, "run", "--share", "--", "true"], env=rig.env, capture_output=True)
    assert done.returncode == 3
    assert b"CKPT_SHARE_DIR" in done.stderr


def open_to_users(rig):
    for directory in [*list(rig.root.parents)[:-2], rig.root]:
        directory.chmod(0o755)
    (rig.gpu / "dev").mkdir()
    for directory in (rig.root, rig.gpu, rig.gpu / "dev"):
        directory.chmod(0o777)
    rig.callback(os.umask, os.umask(0))


@pytest.mark.simulated
def test_it_needs_no_root(rig, card):
    open_to_users(rig)
    user = as_user(NOBODY)
    first = card.start(192, prefix=user)
    digest = request(first, "digest")
    second = card.start(192, "--host-mem", "0", prefix=user)
    others = request(second, "digest")
    assert request(first, "digest") == digest
    jobs = rig.ckpt("status", prefix=user, env={"CKPT_STATE_DIR": rig.path("none")})["jobs"]
    states = {job["processes"][0]["pid"]: job["state"] for job in jobs}
    assert states == {first.pid: "running", second.pid: "parked"}
    assert request(second, "digest") == others


@pytest.mark.simulated
def test_users_of_the_hosts_arbiter_cannot_outrank_each_other(rig, card):
    open_to_users(rig)
    card.host_arbiter("--metrics-file", rig.path("host.prom"))
    rig.ckpt("arbiter", code=3).says("already")
    jobs = [
        card.start(
            192,
            *("--priority", priority),
            steps=FOREVER,
            prefix=as_user(uid),
            env=rig.env | {"CKPT_SHARE_DIR": str(rig.path(f"share-{uid}"))},
        )
        for uid, priority in ((NOBODY, -5), (NOBODY - 1, 5))
    ]
    for job in jobs * 2:
        advances(job)
    assert all(card.wakes(job) >= 1 for job in jobs)
    wait_until(lambda: f'uid="{NOBODY}"' in rig.path("host.prom").read_text(), "a count")
    assert not arbiters_of(rig.path(f"share-{NOBODY}"))


@pytest.mark.simulated
def test_jobs_move_to_the_hosts_arbiter_and_back(rig, card):
    jobs = [card.start(192), card.start(192)]
    digests = [request(job, "digest") for job in jobs]
    arbiter = card.host_arbiter()
    wait_until(lambda: not arbiters_of(card.directory), "the user's arbiter to end")
    assert [request(job, "digest") for job in jobs] == digests
    arbiter.terminate()
    assert arbiter.wait(30) == 0
    assert [request(job, "digest") for job in jobs] == digests


def mebibytes_of_gpu():
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.parametrize("seed", range(int(os.environ.get("CKPT_FAULTS", "1"))))
def test_three_servers_and_a_trainer_answer_as_they_do_alone(rig, card, seed):
    """The arbiter is killed now and then, and so is a fifth job."""
    choose = random.Random(seed)
    size = mebibytes_of_gpu() * 7 // 20 if REAL_GPU else 112
    kinds = ["torch", "jax", "driver"] if REAL_GPU else ["driver"] * 3
    rig.env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    order = [choose.randrange(3) for _ in range(500)]
    steps = 300 if REAL_GPU else 3000

    def trained(job):
        wait_until(lambda: job.lines("trained") or not job.alive(), "the trainer", 200)
        return job.lines("trained")[0][2]

    alone = card.tracked(size, steps, kinds[0])
    weights = trained(alone)
    alone.end()
    expected = []
    for number, kind in enumerate(kinds):
        alone = card.tracked(size + 8 * number, kind=kind)
        expected.append([request(alone, "ask") for _ in range(order.count(number))])
        alone.end()

    trainer = card.start(size, "--priority", "-1", steps=steps, kind=kinds[0])
    servers = [card.start(size + 8 * number, kind=kind) for number, kind in enumerate(kinds)]

    def disturb(delay):
        command = [CKPT, "run", "--share", "--", *script("tenant_job", "driver", size, FOREVER)]
        with subprocess.Popen(command, env=rig.env, stdout=subprocess.DEVNULL) as fifth:
            time.sleep(delay)
            card.kill_arbiter()
            time.sleep(delay)
            fifth.kill()

    answers = [[], [], []]
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        kills = []
        for count, number in enumerate(order):
            if count % 100 == 10:
                kills.append(thread.submit(disturb, choose.uniform(0, 1)))
            answers[number].append(request(servers[number], "ask"))
        for kill in kills:
            kill.result()
    assert answers == expected
    assert trained(trainer) == weights
    assert sum(card.wakes(job) for job in servers) > 20
