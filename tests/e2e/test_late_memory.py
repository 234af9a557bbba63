"""Promise: a job runs on while its host memory is stored, and the snapshot is of one moment."""

import os
import signal
from pathlib import Path

import pytest

from cgroups import Unit
from harness import criu_of, descendants, number_in, process_state, script, wait_until
from rig import BUILD, kill_at_once

MIB = 1 << 20
EVERY_KIND = ["private:40", "huge:16", "shared:8", "dontfork:8", "wipeonfork:8", "guarded:8"]
FORKED = "waits in a fork"
SYS_CLONE = 56


def rewriting(rig, *arguments, prefix=(), ready=1):
    return rig.start([*prefix, *script("rewriting_job", *arguments)], ready=ready)


class StalledSave:
    """A save to a pipe that nobody reads before finish()."""

    def __init__(self, rig, job, *arguments, **options):
        self.rig = rig
        self.errors = rig.path("save.log")
        with self.errors.open("w") as errors:
            command = ["save", "--pid", job.pid, "--to", "-", "--verbose", *arguments]
            self.process = rig.spawn(*command, stderr=errors, **options)
        rig.callback(self.process.communicate)
        rig.callback(self.process.kill)
        self.wait_for("host_drain")

    def wait_for(self, words):
        def is_due():
            return words in self.errors.read_text() or self.process.poll() is not None

        wait_until(is_due, words, 60)
        assert self.process.poll() is None, self.errors.read_text()

    def finish(self):
        copy = self.rig.spawn("copy", "-", self.rig.path(), stdin=self.process.stdout)
        copy.communicate(timeout=60)
        return self.process.wait(60), self.errors.read_text()


def rewrite_all(job, blocks):
    """Returns once the job's first process has written to every page again."""
    before = len(job.lines("changed"))
    job.change()
    while sum(int(row[3]) for row in job.lines("changed")[before + 1 :]) <= blocks:
        job.change()


def assert_restores(rig, job, **options):
    rig.assert_unharmed(job)
    job.end()
    rig.restore(**options)
    job.check()


def test_every_kind_of_memory_is_of_one_moment_though_the_job_rewrites_it(rig):
    job = rewriting(rig, *EVERY_KIND, "replaced:8", "--workers", 2, ready=3)
    save = StalledSave(rig, job)
    rewrite_all(job, 40)
    assert descendants(job.pid) == sorted(job.pids)
    code, log = save.finish()
    assert (code, log.count(FORKED)) == (0, 3), log
    assert_restores(rig, job)


def test_workers_pages_are_stored_once_and_the_next_save_adds_little(rig):
    job = rewriting(rig, "constant:96", "private:4", "--workers", 2, "--rest", 0.01, ready=3)
    first = rig.save(job, "--verbose", to=rig.path("first"))
    assert FORKED in first.stderr
    assert first["stored_bytes"] < 150 * MIB
    # Whether the pages came from a fork or from CRIU, the chunks are the same.
    assert rig.stop(job, "--parent", rig.path("first"))["own_bytes"] < 32 * MIB
    rig.restore(source=rig.path("first"))
    job.check()
    taken = sum(number_in(f"/proc/{pid}/smaps_rollup", "Pss_Anon") for pid in job.pids)
    assert taken * 1024 < 150 * MIB


def test_a_stopped_job_in_a_pid_namespace_is_forked_too(rig):
    original = rewriting(rig, "private:48", "--rest", 0.01)
    rig.save(original, to=rig.path("first"))
    job = rig.restore_copy(original, "--clone", source=rig.path("first"))
    os.kill(job.pid, signal.SIGSTOP)
    wait_until(lambda: process_state(job.pid) == "T", "the job to stop")
    assert FORKED in rig.save(job, "--verbose").stderr
    assert process_state(job.pid) == "T"
    os.kill(job.pid, signal.SIGCONT)
    job.check()
    copy = rig.restore_copy(job, "--clone")
    os.kill(copy.pid, signal.SIGCONT)
    copy.check()


def test_a_job_near_its_memory_limit_is_copied_and_not_forked(rig):
    job = rewriting(rig, "private:96", prefix=rig.limit_memory(144 * MIB))
    save = StalledSave(rig, job)
    rewrite_all(job, 96)
    code, log = save.finish()
    assert (code, FORKED in log) == (0, False), log
    assert_restores(rig, job)


def test_without_room_for_a_copy_the_job_waits_for_the_disk(rig):
    job = rewriting(rig, "private:64")
    saved = rig.save(job, "--host-mem", "16M", "--verbose")
    assert FORKED not in saved.stderr
    assert "host_drain" not in saved.stderr
    assert_restores(rig, job)


def test_a_job_that_grows_meanwhile_costs_a_pipe_its_snapshot_and_not_its_life(rig):
    # The job fits with 150 MiB to spare, but not with its fork.
    limited = rig.limit_memory(1100 * MIB)
    job = rewriting(rig, "private:256", "--growth", 680, prefix=limited)
    save = StalledSave(rig, job)
    rewrite_all(job, 256)
    os.kill(job.pid, signal.SIGHUP)
    wait_until(lambda: job.lines("grown") or not job.alive(), "the job to grow", 60)
    code, log = save.finish()
    assert (code, FORKED in log, "memory ran short" in log) == (1, True, True), log
    rig.assert_unharmed(job)


@pytest.mark.parametrize("to", ["directory", "server"])
def test_a_save_starts_again_without_a_fork_when_memory_runs_short(rig, to):
    job = rewriting(rig, "private:96", "--rest", 0.01, prefix=rig.limit_memory(1 << 30))
    where = rig.serve().url("snap") if to == "server" else rig.path()
    errors = rig.path("save.log")
    # The fork is then still being read when the limit drops.
    slow = {"FAULT_SLOW_READ_US": 50000, "FAULT_PATH": "/proc"}
    with errors.open("w") as log:
        save = rig.spawn("save", "--pid", job.pid, "--to", where, "-v", stderr=log, fault=slow)
    rig.callback(save.kill)
    wait_until(lambda: "host_drain" in errors.read_text() or save.poll(), "the drain", 60)
    rig.leave_headroom(200 * MIB)
    save.communicate(timeout=60)
    log = errors.read_text()
    assert (save.returncode, log.count(FORKED), "starts again" in log) == (0, 1, True), log
    job.check()
    job.end()
    rig.restore(source=where)
    job.check()


def test_a_job_that_ends_meanwhile_leaves_a_whole_snapshot(rig):
    job = rewriting(rig, "private:96")
    save = StalledSave(rig, job)
    job.end()
    code, log = save.finish()
    assert (code, FORKED in log) == (0, True), log
    rig.restore()
    job.check()


def test_the_fork_dies_with_criu_and_the_job_does_not(rig):
    job = rig.holding("big_and_filtered", SYS_CLONE)
    dying = " ".join(script("dying_criu", criu_of(BUILD)))
    criu = rig.wrap_criu(f'if [ "$1" = dump ]; then exec {dying} "$@"; fi')
    rig.save(job, "--engine", "driver", *criu, code=1)
    # One for each try.
    forks = set(descendants(job.pid)) - {job.pid}
    wait_until(lambda: {process_state(fork) for fork in forks} == {"Z"}, "the forks to end")
    statuses = {int(Path(f"/proc/{fork}/stat").read_text().split()[-1]) for fork in forks}
    assert statuses == {signal.SIGKILL}
    rig.assert_unharmed(job)
    rig.stop(job, "--engine", "driver")
    rig.restore()
    job.check()


def test_a_job_that_may_not_fork_is_copied(rig):
    unit = Unit(rig, 1 if Path("/sys/fs/cgroup/pids").exists() else 2)
    if not (unit.directory / "pids.max").exists():
        pytest.skip("needs the pids controller")
    job = rewriting(rig, "private:48", prefix=unit.prefix)
    (unit.directory / "pids.max").write_text("1")
    assert "cannot fork" in rig.save(job, "--verbose").stderr
    assert_restores(rig, job)


def test_a_filter_that_kills_for_a_fork_does_not_see_it(rig):
    job = rig.holding("big_and_filtered", SYS_CLONE)
    assert FORKED in rig.save(job, "--engine", "driver", "--verbose").stderr
    rig.assert_unharmed(job)


def test_the_forks_memory_is_freed_when_ckpt_is_killed(rig):
    job = rewriting(rig, "private:96", prefix=rig.limit_memory(1 << 30))

    def charged():
        lines = rig.memory_limit.with_name("memory.stat").read_text().splitlines()
        stat = {name: int(value) for name, value in map(str.split, lines)}
        return stat.get("rss", stat.get("anon"))

    save = StalledSave(rig, job)
    rewrite_all(job, 96)
    assert charged() > 180 * MIB
    kill_at_once(descendants(save.process.pid))
    wait_until(lambda: charged() < 128 * MIB, "the fork to be freed")
    save.process.wait()
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)
