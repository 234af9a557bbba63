"""A job's files and /dev/shm are there when it comes back, or are refused by name."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import wait_until

pytestmark = pytest.mark.job_size("small")


@pytest.fixture
def sharing(rig):
    directory = rig.spool.with_name(rig.spool.name + "-job")
    semaphore = directory.with_name("sem." + directory.name)
    rig.callback(shutil.rmtree, directory, ignore_errors=True)
    rig.callback(semaphore.unlink, missing_ok=True)
    job = rig.python("shared_memory", directory)
    job.check()
    return job, directory, semaphore


@pytest.mark.alone
def test_dev_shm_is_carried_twice_and_to_an_empty_host(rig, sharing):
    job, directory, semaphore = sharing
    before = set(os.listdir("/dev/shm"))
    rig.stop(job)
    for wipe in (False, False, True):
        if wipe:
            shutil.rmtree(directory)
            semaphore.unlink()
        rig.restore()
        job.check()
        assert set(os.listdir("/dev/shm")) == before
        job.end()


def test_dev_shm_in_use_is_left_alone_and_a_clone_gets_its_own(rig, sharing):
    job, directory, _ = sharing
    rig.save(job)
    job.check()
    rig.restore(code=3).says(f"{directory}/deep/tensor is in use", "--clone")
    clone = rig.restore_copy(job, "--clone")
    for copy in (clone, job, clone):
        copy.check()
    rig.stop(clone, "--force")
    rig.restore_copy(job, "--clone").check()
    job.check()


@pytest.mark.parametrize("change", ["missing", "longer", "edited", "edited in the middle"])
def test_a_changed_or_missing_file_is_refused_by_name(rig, change):
    path = rig.path("data set")
    content = os.urandom(1 << 20)
    path.write_bytes(content)
    rig.path("copy").write_bytes(content)
    os.utime(rig.path("copy"), (1, 1))
    job = rig.python("holding", path)
    rig.stop(job)
    if change == "missing":
        path.unlink()
    else:
        with path.open("r+b") as file:
            file.seek({"longer": 1 << 20, "edited": 10}.get(change, 1 << 19))
            file.write(b"something else")
    rig.restore(code=3).says(f"needs {path}, which")
    rig.ckpt("check", "--from", rig.path(), code=3).says(str(path))
    # As on another host: the same content, in another file of another age.
    rig.path("copy").replace(path)
    rig.restore()
    job.check()


def test_files_with_new_modes_give_one_warning(rig):
    paths = [rig.path(name) for name in "abc"]
    for path in paths:
        path.write_text("data")
    job = rig.python("holding", *paths)
    rig.stop(job)
    for path in paths:
        path.chmod(0o751)
    assert rig.restore().ids == ["file-mode"]
    job.check()


def test_a_working_directory_from_other_mounts_is_found_by_its_path_or_refused(rig):
    rig.path("covered").mkdir()
    script = f"mount -t tmpfs none {rig.path('covered')} && echo && exec cat"
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script], **streams) as other:
        other.stdout.readline()
        job, covered = (
            rig.start(rig.sample_command(gpu=0), cwd=f"/proc/{other.pid}/root{directory}")
            for directory in (rig.root, rig.path("covered"))
        )
        blockers = rig.ckpt("check", "--pid", covered.pid, code=3).says("working directory")[
            "blockers"
        ]
        assert rig.save(covered, code=3)["blockers"] == blockers
        rig.stop(job)
    rig.restore()
    assert os.path.samefile(f"/proc/{job.pid}/cwd", rig.root)
    job.check()


def test_a_file_that_lives_on_under_another_name_is_refused(rig):
    rig.path("a").write_text("data")
    os.link(rig.path("a"), rig.path("b"))
    job = rig.python("holding", rig.path("a"))
    rig.path("a").unlink()
    rig.save(job, "--stop", code=3).says(str(rig.path("a")), "another link")


@pytest.mark.parametrize("lock", ["none", "flock", "lockf"])
def test_a_clone_is_refused_a_file_that_its_original_writes_or_locks(rig, lock):
    rig.path("database").write_text("rows")
    job = rig.python("writing", rig.path("database"), lock)
    rig.save(job)
    rig.restore("--clone", code=3).says("writes to" if lock == "none" else "locks", "database")
    job.end()
    rig.restore_copy(job, "--clone").check()


def test_dev_shm_that_the_job_only_read_is_not_overwritten_and_its_directory_is_made(rig):
    directory = rig.spool / "work"
    directory.mkdir()
    (directory / "data").write_text("old")
    job = rig.python("holding", directory / "data", prefix=["env", f"--chdir={directory}"])
    rig.stop(job)
    (directory / "data").write_text("new")
    rig.restore(code=3).says("data has been changed by someone else")
    assert (directory / "data").read_text() == "new"
    shutil.rmtree(directory)
    rig.restore()
    job.check()


@pytest.mark.simulated
def test_a_failed_restore_puts_dev_shm_back(rig):
    path = rig.spool / "state"
    path.write_text("old")
    script = f'exec 3<>{path}; exec "$@"'
    job = rig.start(["sh", "-c", script, "-", *rig.sample_command()])
    rig.stop(job)
    path.write_text("new")
    rig.set("fail-Restore", 999)
    rig.restore(code=1)
    assert (os.listdir(rig.spool), path.read_text()) == (["state"], "new")
    rig.restore()
    assert (os.listdir(rig.spool), path.read_text()) == (["state"], "old")


def test_a_childs_own_output_file_is_not_redirected(rig):
    rig.path("results").touch()
    script = f'"$@" >{rig.path("results")} & exec "$@"'
    job = rig.start(["sh", "-c", script, "-", *rig.sample_command(gpu=0)])
    wait_until(lambda: "beat" in rig.path("results").read_text(), "the child")
    rig.stop(job)
    size = rig.path("results").stat().st_size
    rig.restore_copy(job, processes=1).check()
    wait_until(lambda: rig.path("results").stat().st_size > size, "more results")


def test_a_log_in_dev_shm_goes_on_where_the_host_sees_it(rig):
    rig.new_log = lambda: Path(tempfile.mkstemp(dir=tempfile.mkdtemp(dir=rig.spool))[1])
    job = rig.job()
    rig.stop(job)
    shutil.rmtree(job.log.parent)
    for _ in range(2):
        clone = rig.adopt(rig.restore("--clone")["pid"], job.log)
        clone.check()
        rig.stop(clone, "--force")
    rig.restore_copy(job, "--clone").check()


def test_a_log_without_its_directory_is_known_before_a_migration_pauses(rig):
    rig.path("logs/job").mkdir(parents=True)
    with rig.path("logs/job/errors").open("w") as errors:
        job = rig.start(rig.sample_command(), stderr=errors)
    rig.save(job)
    hide = f'mount -t tmpfs none {rig.path("logs")}; exec "$@"'
    elsewhere = ["unshare", "--mount", "sh", "-c", hide, "-"]
    server = rig.serve("--allow-restore", prefix=elsewhere)
    move = ["migrate", "--pid", job.pid, "--to", server.url(), "--clone"]
    rig.ckpt(*move, code=3).says("logs/job/errors is missing", "--stderr")
    look = ["check", "--from", rig.path(), "--clone"]
    rig.ckpt(*look, prefix=elsewhere, code=3).says("logs/job/errors")
    rig.ckpt(*look, "--stderr", job.log, prefix=elsewhere)
    job.check()


def test_no_later_batch_gets_the_inode_number_of_one_that_was_saved(rig):
    job = rig.python("holding_batches")
    # Each clone has a new /dev/shm, and its check leaves it with batches from there.
    for _ in range(2):
        rig.stop(job, "--force")
        job = rig.restore_copy(job, "--clone")
        job.check()
