"""Promise: one `ckpt run --to` keeps a job alive, and never trades good snapshots for bad ones."""

import contextlib
import fcntl
import os
import pty
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from harness import (
    descendants,
    number_in,
    process_state,
    script,
    signal_all,
    stop_tree,
    wait_until,
    wait_until_at_rest,
)
from rig import BRIEF, flip
from supervision import PREEMPTED, Run
from tenants import Card, arbiters_of, request

OWN_FAILURE = 125
OFTEN = ["--every", "50ms"]
# Its PIDs say nothing to others, as those of another host do not.
ELSEWHERE = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit', "-"]


def numbers(rig, location):
    return [int(one["location"][-6:]) for one in rig.ckpt("list", location)["snapshots"]]


def states(rig, location):
    return [one["state"] for one in rig.ckpt("list", location)["series"]]


def parent_of(pid):
    return number_in(f"/proc/{pid}/status", "PPid")


def is_gone(pid):
    return process_state(pid) in ("", "Z")


def test_a_job_goes_on_after_notices_and_kills_and_then_stays_finished(rig, place):
    def run(*more):
        return Run(rig, place("run"), "--files", "out", *more, ways=["files"])

    first = run().go_on()
    assert states(rig, place("run")) == ["running"]
    first.notice()
    assert is_gone(first.pid_of()) and states(rig, place("run")) == ["stopped"]
    shutil.rmtree(rig.path("out"))
    second = run(*OFTEN).await_saves(3).go_on()
    assert second.steps()[0] == first.steps()[-1] + 1
    os.kill(second.pid_of(), signal.SIGKILL)
    second.ends(128 + signal.SIGKILL)
    third = run().go_on()
    assert third.origin() == second.saves()[-1]
    rig.path("exit").touch()
    third.ends(0, "has finished")
    written = list(map(int, rig.path("out/steps").read_text().split()))
    assert written == list(range(1, third.steps()[-1] + 1))

    assert run().ends(0, "not run again").steps() == []
    assert states(rig, place()) == ["finished"]
    rig.path("exit").unlink()
    fresh = run("--fresh").go_on()
    assert fresh.steps()[0] == 1
    # The job that was given up stays so, although its snapshots are still the newest.
    os.kill(fresh.pid_of(), signal.SIGKILL)
    fresh.ends(128 + signal.SIGKILL)
    assert run().go_on().notice().steps()[0] == 1
    assert len(numbers(rig, place("run"))) == 2
    if not place().startswith("tcp:"):
        rig.assert_tidy()


@pytest.mark.simulated
@pytest.mark.parametrize("options", [[], ["--track"]])
def test_a_gpu_job_is_whole_wherever_the_notice_falls(rig, options):
    rig.set("copy-delay-us", 2_000)
    # A save fails if the job starts to use CUDA under it.
    gate = ["--before", "until grep -q 'ready on the GPU' job-0.log; do sleep 0.01; done"]
    for delay in (0, 0.1, 0.25, 0.5):
        run = Run(rig, rig.path(), *options, *OFTEN, *gate, command=rig.sample_command())
        run.await_saves().process.send_signal(signal.SIGUSR1)
        run.until(lambda run=run: run.job.lines("check"), "a check")
        assert run.job.lines("check")[0][2] == "passed"
        time.sleep(delay)
        run.notice()
        assert all(one["ok"] for one in run.results())
    rig.assert_tidy()


@pytest.mark.simulated
def test_a_job_that_shares_its_gpu_is_kept_alive_without_its_arbiter(rig):
    def run():
        command = script("tenant_job", "driver", 192)
        return Run(rig, rig.path(), "--share", "--host-mem", "1G", command=command)

    card = Card(rig)
    first = run()
    job = first.until(lambda: first.job.lines("ready"), "the job").job
    digest = request(job, "digest")
    card.kill_arbiter()
    wait_until(lambda: arbiters_of(card.directory), "another arbiter")
    other = card.start(192)
    job.pid = first.pid_of("ready")
    assert card.parked(job) > 0
    first.notice()
    assert len(rig.ckpt("inspect", rig.path())["processes"]) == 2

    second = run()
    second.until(second.origin, "the job")
    assert request(job, "digest") == digest and card.parked(other) > 0
    request(other, "ask")
    second.notice()
    assert other.alive() and arbiters_of(card.directory)


@pytest.mark.parametrize("stage", ["claim", "pack", "manifest"])
def test_a_notice_does_not_throw_a_save_away(rig, bucket, stage):
    """It comes before the pause, or when the job runs again and its snapshot is on its way."""
    reached, proceed = threading.Event(), threading.Event()

    def hold_once(exchange):
        if exchange.command == "PUT" and stage in exchange.path and not reached.is_set():
            reached.set()
            proceed.wait(60)
        exchange.relay()

    bucket.proxy.respond = hold_once
    # Waiting for a slow hook does not make the rest of the round any shorter.
    hook = f"sleep {6 * (stage == 'manifest')}; touch {rig.path('begun')}"
    run = Run(rig, bucket.url("run"), "--every", "1s", "--before", hook, ways=["big"])
    assert reached.wait(60)
    run.process.terminate()
    # A save that has less than an eighth of its time left is followed by another.
    time.sleep(max(0.5, (time.time() - rig.path("begun").stat().st_mtime) / 4))
    proceed.set()
    run.ends(PREEMPTED)
    assert len(run.saves()) == 1 and bucket.uploaded() < 40 << 20
    assert Run(rig, bucket.url("run"), ways=["big"]).go_on().origin() == run.saves()[0]


def test_files_that_the_job_has_yet_to_make_do_not_keep_it_from_being_saved(rig):
    first = Run(rig, rig.path(), "--files", "later").go_on()
    first.notice().ends(PREEMPTED, "later does not exist yet")
    second = Run(rig, rig.path(), "--files", "later").go_on()
    rig.path("later").write_text("made")
    second.notice()
    rig.path("later").unlink()
    Run(rig, rig.path(), "--files", "later").go_on()
    assert rig.path("later").read_text() == "made"


def test_streams_signals_and_the_status_pass_through(rig):
    command = ["sh", "-c", 'while read line; do echo "$line"; echo "$line" >&2; done; exit 42']
    for word in ("first", "second"):
        run = Run(rig, rig.path(), command=command, stdin=subprocess.PIPE)
        run.process.stdin.write(f"{word}\n".encode())
        run.process.stdin.flush()
        run.until(lambda run=run, word=word: f"\n{word}\n" in f"\n{run.errors}", "its answer")
        assert run.job.log.read_text() == f"{word}\n"
        if word == "first":
            run.notice()
        run.process.stdin.close()
    run.ends(42, "exited with 42")

    run = Run(rig, rig.path("other"), "--notice", "USR2", ways=["graceful"]).go_on()
    os.killpg(run.process.pid, signal.SIGUSR1)
    run.until(lambda: run.job.lines("signal"), "the signal").go_on().process.send_signal(12)
    assert [row[2] for row in run.ends(PREEMPTED).job.lines("signal")] == ["USR1"]
    Run(rig, rig.path("none"), command=["no-such-program"]).ends(127, "no-such-program")


def test_a_terminals_keys_reach_the_whole_job(rig):
    ours, theirs = pty.openpty()
    rig.callback(os.close, ours)
    rig.callback(os.close, theirs)
    take_terminal = ["sh", "-c", f'exec "$@" <>{os.ttyname(theirs)}', "-"]
    command = ["sh", "-c", '"$@"; exit', "-", *script("supervised_job")]
    run = Run(rig, rig.path(), command=command, prefix=take_terminal).go_on()
    os.write(ours, b"\x1a")
    wait_until(lambda: process_state(run.pid_of()) == process_state(run.process.pid) == "T", "^Z")
    run.process.send_signal(signal.SIGCONT)
    run.go_on()
    os.write(ours, b"\x03")
    run.ends(128 + signal.SIGINT, "KeyboardInterrupt")


@pytest.mark.parametrize("way", ["daemon", "leader"])
def test_a_daemon_stays_within_the_job_and_ends_with_it(rig, way):
    """The leader of its session has gone, or is still there."""
    for _ in range(2):
        run = Run(rig, rig.path(), ways=[way]).go_on()
        if not run.origin():
            daemon = run.until(lambda run=run: run.job.lines("daemon"), "it").pid_of("daemon")
            wait_until(lambda: parent_of(daemon) == parent_of(run.pid_of()), "an orphan")  # noqa: B023
        assert parent_of(daemon) == parent_of(run.pid_of())
        run.notice()
        assert is_gone(daemon)
    last = Run(rig, rig.path(), ways=[way]).go_on()
    assert not is_gone(daemon)
    rig.path("exit").touch()
    last.ends(0, "left behind")
    assert is_gone(daemon)


def test_a_job_that_gets_the_notice_first_has_no_last_snapshot_and_has_not_finished(rig):
    run = Run(rig, rig.path(), *OFTEN, ways=["graceful"]).go_on().await_saves()
    run.process.send_signal(signal.SIGSTOP)
    os.kill(run.pid_of(), signal.SIGTERM)
    wait_until(lambda: is_gone(run.pid_of()), "its end")
    run.process.terminate()
    run.process.send_signal(signal.SIGCONT)
    assert run.ends(6, "no last snapshot").results()[-1]["error"]["id"] == "no-last-snapshot"
    assert Run(rig, rig.path(), ways=["graceful"]).go_on().origin()


def test_a_job_that_cannot_be_saved_gets_the_notice_itself(rig):
    run = Run(rig, rig.path(), "--before", "false", ways=["graceful"]).go_on()
    run.process.terminate()
    run.ends(6, "no last snapshot: the --before command failed")
    assert [row[2] for row in run.job.lines("signal")] == ["TERM"]


def test_a_last_save_that_is_refused_is_tried_again(rig):
    fails_once = f"! mkdir {rig.path('tried')}"
    run = Run(rig, rig.path(), "--before", fails_once).go_on()
    run.process.terminate()
    run.ends(PREEMPTED)
    assert [failure["id"] for failure in run.failures()] == ["hook-failed"]


def test_a_series_that_cannot_be_used_is_never_a_fresh_start(rig, bucket):
    def refused(error, *options, **more):
        run = Run(rig, bucket.url("run"), *options, **more).ends(OWN_FAILURE)
        assert run.steps() == [] and run.results()[-1]["error"]["id"] == error

    keys = [["--encrypt-key", rig.path(name)] for name in ("key", "other-key")]
    for key in keys:
        rig.ckpt("keygen", key[1])
    Run(rig, bucket.url("run"), *keys[0]).go_on().notice()
    refused("key-needed")
    refused("wrong-key", *keys[1])
    refused("wrong-job", *keys[0], ways=["another"])
    refused("bad-credentials", *keys[0], env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    bucket.proxy.respond = lambda exchange: exchange.hang_up()
    refused("peer-unreachable", *keys[0], "--peer-timeout", "100ms")
    bucket.proxy.respond = lambda exchange: exchange.relay()

    record = bucket.get("run/.ckpt-series")
    bucket.put("run/.ckpt-series", record.replace(b'"finished":false', b'"finished":true'))
    refused("damaged", *keys[0])
    bucket.delete("run/.ckpt-series")
    refused("wrong-key", *keys[1])
    refused("wrong-job", *keys[0], ways=["another"])
    bucket.put("run/snap-000001/manifest.json", b"")
    refused("damaged", *keys[0])


def test_snapshots_that_are_damaged_or_crash_the_job_twice_are_passed_over(rig):
    def run(keep=3):
        return Run(rig, rig.path(), "--keep", keep)

    (good,) = run().go_on().notice().saves()
    rig.path("poison").touch()
    (poisoned,) = run().go_on().notice().saves()
    (damaged,) = run().go_on().notice().saves()
    flip(next(Path(damaged).glob("*.index")), 100)
    rig.path("trigger").touch()
    assert [run().ends(1).origin() for _ in range(2)] == [poisoned] * 2
    assert run(keep=2).go_on().notice().ends(PREEMPTED, "passed over").origin() == good
    assert Path(good).exists()


def test_the_last_snapshot_from_before_a_workers_death_stays(rig):
    run = Run(rig, rig.path(), *OFTEN, "--keep", 1, ways=["worker"]).go_on().await_saves(2)
    worker = run.pid_of("worker")
    wait_until(lambda: process_state(worker) == "S", "a moment between two pauses")
    os.kill(worker, signal.SIGKILL)
    run.await_saves(4).notice().ends(PREEMPTED, f"process {worker} (python3) was killed by SIGKILL")
    assert rig.ckpt("prune", rig.root, "--keep", 1)["removed"] == []
    pinned, newest = rig.ckpt("list", rig.path())["snapshots"]
    assert rig.ckpt("list", rig.path())["series"][0]["pinned"] == [pinned["location"]]
    for snapshot, has_worker in ((pinned, True), (newest, False)):
        processes = rig.ckpt("inspect", snapshot["location"])["processes"]
        assert (worker in [one["pid"] for one in processes]) == has_worker


@contextlib.contextmanager
def record_at_rest(series):
    """In a directory, a writer that hangs while it changes the record keeps all others out."""
    lock = series / ".ckpt-series.lock"
    while series.is_dir():
        with lock.open("a") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            # A holder removes the file as it leaves.
            if os.fstat(file.fileno()).st_nlink > 0:
                yield
                return
    yield


@pytest.mark.parametrize("place", ["directory", "server", "bucket"], indirect=True)
def test_a_living_writer_keeps_its_lease_and_a_silent_one_loses_it(rig, place):
    def run(*options):
        return Run(rig, place("run"), "--lease", BRIEF, *options, prefix=ELSEWHERE)

    first = run("--every", "300ms").go_on().await_saves()
    assert run().ends(OWN_FAILURE, "is being written by process").steps() == []
    rig.ckpt("delete", place("run"), code=3).says("is being written")

    # At any moment of a save, as if its host had hung.
    with record_at_rest(Path(place("run"))):
        stop_tree(first.process.pid)
        # A change that is on its way to the store would be a sign of life.
        wait_until_at_rest(os.getpid())
    second = run().go_on()
    before = numbers(rig, place("run"))
    signal_all(descendants(first.process.pid), signal.SIGCONT)
    first.ends(OWN_FAILURE, "has taken over the series")
    # A commit that had begun may still land.
    assert before[-1] in numbers(rig, place("run")) and second.go_on()


def test_a_job_that_exits_with_0_when_it_is_told_to_end_has_not_finished(rig):
    options = ["--notice", "USR2", *OFTEN]
    run = Run(rig, rig.path(), *options, ways=["graceful"]).go_on().await_saves()
    run.process.terminate()
    run.ends(0)
    assert Run(rig, rig.path(), *options, ways=["graceful"]).go_on().origin()


def test_a_silent_supervisor_spares_its_job_if_another_command_saves_that(rig):
    run = Run(rig, rig.path(), "--lease", "1s").go_on()
    wait_until(lambda: '"job":{' in rig.path("snap/.ckpt-series").read_text(), "the record")
    reaper = parent_of(run.pid_of())
    run.silence()
    with rig.spawn("save", "--pid", reaper, "--to", rig.path(), "--every", "50ms") as saver:
        rig.callback(saver.kill)
        wait_until(lambda: rig.path("snap/snap-000002").exists(), "its saves", 90, 0.001)
        run.process.send_signal(signal.SIGCONT)
        run.until(lambda: "only waits for the job" in run.errors, "it to give way").go_on()
        saver.terminate()
    rig.path("status").write_text("7")
    rig.path("status").rename(rig.path("exit"))
    run.ends(7)


def test_a_writer_takes_back_a_lease_that_a_rival_has_given_up(rig):
    run = Run(rig, rig.path(), "--lease", "1s").go_on()
    wait_until(lambda: '"job":{' in rig.path("snap/.ckpt-series").read_text(), "the record")
    run.silence()
    Run(rig, rig.path()).ends(OWN_FAILURE, "still runs")
    assert states(rig, rig.path()) == ["stopped"]
    run.process.send_signal(signal.SIGCONT)
    run.until(lambda: states(rig, rig.path()) == ["running"], "its lease")


def test_a_job_that_outlives_its_supervisor_is_not_started_twice(rig):
    run = Run(rig, rig.path()).go_on()
    orphan = rig.adopt(parent_of(run.pid_of()), run.job.log)
    wait_until(lambda: '"job":{' in rig.path("snap/.ckpt-series").read_text(), "the record")
    run.process.kill()
    run.process.wait()
    Run(rig, rig.path()).ends(OWN_FAILURE, f"still runs, as process {orphan.pid}")
    assert orphan.alive()


@pytest.mark.unprivileged
@pytest.mark.parametrize(
    "options", ["--every 1m", "--fresh", "--to - ", "--to x --keep 0", "--to x --notice KILL"]
)
def test_a_wrong_command_line_starts_nothing(rig, options):
    run = rig.spawn("run", *options.split(), "--", "touch", "ran", spool=False, cwd=rig.root)
    assert run.wait(30) == 2 and not rig.path("ran").exists()
