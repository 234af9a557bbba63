"""--files and --restore-files."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from harness import wait_until
from rig import biggest_pack, flip

pytestmark = pytest.mark.job_size("small")

MIB = 1 << 20


def state_of(top):
    """All that a restore must bring back, by name."""
    found, first_names = {}, {}
    for path in sorted([top, *top.rglob("*")]):
        if ".ckpt-aside-" in str(path):
            continue
        status = path.lstat()
        facts = [status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns]
        if path.is_symlink():
            facts.append(os.readlink(path))
        elif path.is_file():
            facts += [path.read_bytes(), first_names.setdefault(status.st_ino, path)]
        found[path] = facts
    return found


@pytest.fixture
def run(rig):
    """A directory with one of everything."""
    top = rig.path("run")
    (top / "deep/er").mkdir(parents=True)
    (top / "empty").touch()
    (top / "table.csv").write_text("1,2\n")
    (top / "deep/weights").write_bytes(os.urandom(5 * MIB + 7))
    (top / "deep/er" / os.fsdecode(b"odd \\ \n\xff \xe6\x97\xa5")).write_text("odd")
    with (top / "sparse").open("wb") as file:
        file.seek(20 * MIB)
        file.write(b"middle")
        file.truncate(50 * MIB)
    os.link(top / "table.csv", top / "deep/same.csv")
    (top / "latest").symlink_to("deep/weights")
    (top / "outside").symlink_to(rig.path("precious"))
    os.mkfifo(top / "fifo")
    rig.path("precious").write_text("precious")
    os.chown(top / "deep/weights", 1234, 2345)
    os.lchown(top / "latest", 1234, 2345)
    (top / "deep/weights").chmod(0o4750)
    (top / "deep/er").chmod(0o1700)
    os.utime(top / "table.csv", ns=(10**18, 10**18 + 1))
    return top


def test_missing_files_come_back_with_all_their_attributes(rig, run):
    job, before = rig.job(), state_of(run)
    rig.stop(job, "--files", run)
    rig.ckpt("copy", rig.path(), rig.path("copy"))
    rig.ckpt("verify", rig.path("copy"))
    shutil.rmtree(run)
    restored = rig.restore(source=rig.path("copy"))
    assert state_of(run) == before
    assert (run / "sparse").stat().st_blocks * 512 < 4 * MIB
    assert len(restored["restored_files"]) == len(before)
    rig.assert_unharmed(job)


def test_a_restore_that_was_killed_among_the_files_can_be_run_again(rig, run):
    job, before = rig.job(gpu=0), state_of(run)
    rig.stop(job, "--files", run)
    shutil.rmtree(run)
    fault = {"FAULT": "both", "FAULT_AT": "ftruncate:1", "FAULT_PATH": run}
    rig.spawn("restore", "--from", rig.path(), fault=fault).communicate()
    assert list(run.rglob(".ckpt-new-*"))
    assert rig.restore().ids == []
    # The directory that was saved with an unfinished one's mode keeps the time of its last entry.
    del before[run / "deep/er"]
    assert {path: facts for path, facts in state_of(run).items() if path.name != "er"} == before
    job.check()


def change_everything(run):
    with (run / "table.csv").open("a") as file:
        file.write("3,4\n")
    times = (run / "deep/weights").stat()
    flip(run / "deep/weights", 3 * MIB)
    os.utime(run / "deep/weights", ns=(times.st_atime_ns, times.st_mtime_ns))
    flip(run / "sparse", MIB)
    (run / "empty").unlink()
    (run / "empty").mkdir()
    (run / "deep/journal").write_text("new")


def test_files_that_differ_are_refused_or_moved_aside(rig, run):
    job, before = rig.job(), state_of(run)
    rig.stop(job, "--files", run)
    change_everything(run)
    changed = state_of(run)
    names = ["table.csv", "deep/same.csv", "deep/weights", "sparse", "empty"]
    for command in ("check", "restore"):
        refused = rig.ckpt(command, "--from", rig.path(), code=3).says(*names, "--restore-files")
        assert refused["error"]["id"] == "file-differs"
    assert state_of(run) == changed

    moved = {one["path"]: Path(one["to"]) for one in rig.restore("--restore-files")["moved_aside"]}
    assert state_of(run) == before
    assert set(moved) == {str(run / name) for name in [*names, "deep/journal"]}
    assert moved[str(run / "table.csv")].read_text() == "1,2\n3,4\n"
    assert moved[str(run / "deep/journal")].read_text() == "new"
    rig.assert_unharmed(job)

    rig.save(job, "--files", run, to=rig.path("second"))
    assert len(rig.ckpt("inspect", rig.path("second"))["saved_files"]) == len(before)


def test_a_restore_that_fails_puts_everything_back(rig, run):
    job = rig.job()
    rig.stop(job, "--files", run)
    change_everything(run)
    changed = {path: facts for path, facts in state_of(run).items() if not path.is_dir()}
    failed = rig.restore("--restore-files", "--signal", "RTMIN+9", code=None)
    assert failed["error"]["id"] == "signal-unhandled"
    assert changed.items() <= state_of(run).items()
    assert list(run.rglob(".ckpt-*")) == []
    rig.restore("--restore-files")
    rig.assert_unharmed(job)


def test_a_file_that_the_job_has_open_keeps_its_inode(rig, run):
    path = run / "deep/weights"
    job, before, inode = rig.python("writing", path, "none"), state_of(run), path.stat().st_ino
    rig.stop(job, "--files", run)
    path.write_text("later")
    rig.restore("--restore-files", "--signal", "RTMIN+9", code=1)
    assert path.read_text() == "later" and list(run.rglob(".ckpt-*")) == []
    (moved,) = rig.restore("--restore-files")["moved_aside"]
    assert Path(moved["to"]).read_text() == "later"
    assert (state_of(run), path.stat().st_ino) == (before, inode)
    job.check()


def test_no_file_is_taken_from_under_another_process(rig, run):
    path = run / "deep/weights"
    job = rig.python("writing", path, "none")
    rig.stop(job, "--files", run)
    with path.open("ab", buffering=0) as orphans:
        orphans.write(b"more")
        rig.restore("--restore-files", code=3).says(str(path), "another process")
    (run / "new").mkdir()
    with (run / "new/log").open("w"):
        rig.restore("--restore-files", "--clone", code=3).says("new/log")


def test_a_users_link_does_not_choose_what_root_saves_and_puts_back(rig, run):
    os.lchown(run / "outside", 1234, 1234)
    job = rig.job(gpu=0)
    rig.save(job, "--files", run / "outside", code=2).says("real path")
    rig.save(job, "--files", run / "latest")


def test_a_link_that_has_appeared_is_not_followed(rig, run):
    job, before = rig.job(), state_of(run)
    rig.stop(job, "--files", run / "deep/er", "--files", run / "table.csv")
    elsewhere = rig.path("elsewhere")
    (run / "deep").rename(elsewhere)
    shutil.rmtree(elsewhere / "er")
    (run / "deep").symlink_to(elsewhere)
    (run / "table.csv").unlink()
    (run / "table.csv").symlink_to(rig.path("precious"))
    rig.restore("--restore-files", code=3).says("symbolic link")
    assert not (elsewhere / "er").exists()

    (run / "deep").unlink()
    rig.restore("--restore-files")
    assert rig.path("precious").read_text() == "precious"
    assert stat.S_ISREG((run / "table.csv").lstat().st_mode)
    assert state_of(run / "deep/er").items() <= before.items()
    job.check()


def test_unchanged_files_cost_no_space_and_no_pause(rig, run):
    (run / "big").write_bytes(os.urandom(64 * MIB))
    job = rig.job(gpu=0, host="1M")  # which it keeps rewriting
    first = rig.save(job, "--files", run, "--verbose")
    assert " 0 of 6 files are read in the pause" in first.stderr
    second = rig.save(job, "--files", run, "--parent", rig.path(), to=rig.path("second"))
    assert first["own_bytes"] > 64 * MIB > 8 * second["own_bytes"]
    before = state_of(run)
    job.end()
    shutil.rmtree(run)
    rig.ckpt("delete", rig.path())
    rig.restore(source=rig.path("second"))
    assert state_of(run) == before


@pytest.mark.parametrize("tracked", [False, True])
def test_files_travel_through_a_server(rig, run, tracked):
    server, job, before = rig.serve(), rig.job(tracked), state_of(run)
    rig.save(job, "--files", run, to=server.url("snap"))
    job.end()
    shutil.rmtree(run)
    rig.restore(source=server.url("snap"))
    assert state_of(run) == before
    job.check()


def test_a_damaged_file_is_never_put_in_place(rig, run):
    (run / "big").write_bytes(os.urandom(64 * MIB))
    job = rig.job(gpu=0)
    rig.stop(job, "--files", run)
    shutil.rmtree(run)
    flip(biggest_pack(rig.path()), 30 * MIB + 100)
    rig.restore(code=4)
    assert not run.exists()


def test_a_save_names_the_written_files_that_it_does_not_hold(rig, run):
    job = rig.python("writing", run / "table.csv", "none")
    (warning,) = rig.save(job)["warnings"]
    assert warning["id"] == "file-not-saved" and "table.csv" in warning["message"]
    assert rig.save(job, "--files", run, "--force")["warnings"] == []


def test_paths_that_cannot_be_saved_are_refused(rig, run):
    job = rig.job(gpu=0)
    for path in (run / "nothing", "/proc", "/", rig.root, run / "fifo"):
        assert rig.save(job, "--files", path, code=3)["error"]["id"] == "bad-path"
    for number in range(50_000):
        os.link(run / "empty", run / f"deep/{number}")
    rig.save(job, "--files", run, code=3).says("more than 50000 files")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("where", ["state", "new/state", "deep/er/empty"])
def test_a_suspended_jobs_state_is_not_moved_aside(rig, where):
    run = rig.path("run")
    (run / "deep/er/empty").mkdir(parents=True)
    job, other = rig.job(gpu=0), rig.job()
    rig.stop(job, "--files", run)
    rig.ckpt("suspend", "--pid", other.pid, "--to", run / where)
    # The second time as from another host, which has no journal of it.
    for env in ({}, {"CKPT_STATE_DIR": rig.path("elsewhere")}):
        refused = rig.restore("--restore-files", env=env, code=3).says(str(run / where))
        assert refused.ids[0] == "in-use"
    rig.ckpt("resume", "--pid", other.pid)
    other.check()
    rig.restore("--restore-files")
    job.check()


@pytest.mark.parametrize("user", ["restore", "server", "copy"])
def test_no_other_directory_in_use_is_moved_aside(rig, user):
    run, source = rig.path("run"), rig.path()
    run.mkdir()
    rig.stop(rig.job(gpu=0), "--files", run)
    if user == "restore":
        source = source.rename(run / "snap")
    elif user == "server":
        rig.serve(directory=run / "store")
    else:
        copy = rig.spawn("copy", "-", run / "snap", stdin=subprocess.PIPE)
        rig.callback(copy.communicate, timeout=30)
        wait_until(lambda: list(run.glob(".ckpt-partial-*/*.claim")), "the copy to begin")
    before = os.listdir(run)
    assert rig.restore("--restore-files", source=source, code=3).ids[0] == "in-use"
    assert os.listdir(run) == before
