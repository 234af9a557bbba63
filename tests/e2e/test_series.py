"""Series, labels, list, delete and prune."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness import has_ended, memory_job, script, wait_until
from rig import BRIEF, flip

pytestmark = pytest.mark.job_size("small")


class Series:
    def __init__(self, rig, job, to, *arguments, every="50ms", **options):
        self._results, self.log = rig.new_log(), rig.new_log()
        with self._results.open("w") as stdout, self.log.open("w") as stderr:
            command = ["save", "--pid", job.pid, "--to", to, "--every", every, "--json"]
            self.process = rig.spawn(*command, *arguments, stdout=stdout, stderr=stderr, **options)
        rig.callback(self.process.wait)
        rig.callback(self.process.kill)

    def results(self, ok=True):
        results = map(json.loads, self._results.read_text().split("\n")[:-1])
        return [result for result in results if result["ok"] == ok]

    def await_first(self, count):
        """They may be there already."""
        wait_until(lambda: len(self.results()) >= count, "saves")
        return self

    def await_more(self, count):
        return self.await_first(len(self.results()) + count)

    def end(self, how=signal.SIGINT):
        self.process.send_signal(how)
        assert self.process.wait(60) == 0
        return [result["location"] for result in self.results()]


def listed(rig, location, *arguments):
    return [one["location"] for one in rig.ckpt("list", location, *arguments)["snapshots"]]


@pytest.mark.parametrize("tracked", [False, True])
def test_a_series_keeps_its_newest_and_each_is_incremental(rig, place, tracked):
    job = rig.job(tracked)
    series = Series(rig, job, place("run"), "--keep", 3).await_first(5)
    saved = series.end()
    assert listed(rig, place("run"))[-3:] == saved[-3:]
    assert saved[0] not in listed(rig, place("run"))
    first, *later = series.results()
    assert all(save["reused_bytes"] > first["stored_bytes"] / 2 for save in later)
    job.check()
    job.end()
    assert rig.restore(source=place("run"))["location"] == saved[-1]
    job.check()


@pytest.mark.parametrize("place", ["directory", "encrypted"], indirect=True)
def test_a_parent_is_read_between_the_rounds_and_not_in_them(rig, place):
    job, log = rig.start(memory_job(24)), rig.path("faults.log")
    hooks = ["--before", f"echo begin >>{log}", "--after", f"echo end >>{log}"]
    watch = {"FAULT_PATH": place()}
    Series(rig, job, place("run"), "--io", "sync", *hooks, fault=watch).await_first(3).end()
    reads = [0]
    for call in rig.watched_calls():
        if call[0] in ("begin", "end"):
            reads.append(0)
        reads[-1] += call[0] == "pread" and call[1].endswith(".pack")
    _, _, before_second, in_second, before_third, in_third, *_ = reads
    assert min(before_second, before_third) >= 24
    # Only what it moves out of a pack that is mostly dead.
    assert max(in_second, in_third) < before_second / 2


@pytest.mark.parametrize("hook", ["--after", "--before"])
def test_damage_between_rounds_is_not_handed_down(rig, hook):
    """The hook does it once: before the check of the first snapshot, or after."""
    job, done = rig.start(memory_job(24)), rig.path("done")
    spoil = "dd if=/dev/urandom of=$pack bs=1M seek=8 count=3 conv=notrunc status=none"
    command = f"pack=$(echo {rig.path()}/snap-000001/*.pack); "
    command += f"[ -e {done} ] || [ ! -f $pack ] || {{ {spoil}; touch {done}; }}"
    series = Series(rig, job, rig.path(), "--keep", 99, hook, command).await_first(2)
    first, second, *_ = series.end()
    rig.ckpt("verify", first, code=4)
    assert rig.ckpt("verify", second)["shared_bytes"] > 0


def test_a_signal_does_not_wait_for_the_check_of_a_parent(rig):
    job, log = rig.job(gpu=0, host="64M"), rig.path("faults.log")

    def reads():
        return sum(call[0] == "pread" and call[1].endswith(".pack") for call in rig.watched_calls())

    slow = {"FAULT_PATH": rig.path(), "FAULT_SLOW_READ_US": 200_000}
    series = Series(rig, job, rig.path(), "--io", "sync", "--threads", 1, fault=slow).await_first(1)
    wait_until(lambda: log.exists() and reads(), "the check")
    assert len(series.end(signal.SIGTERM)) == 1
    assert reads() < 32
    rig.assert_unharmed(job)


def test_sigterm_takes_a_last_snapshot_only_with_stop(rig):
    job = rig.job()
    assert len(Series(rig, job, rig.path(), every="1h").await_first(1).end(signal.SIGTERM)) == 1
    assert len(Series(rig, job, rig.path(), "--stop", every="1h").await_first(1).end()) == 1
    job.check()
    saved = Series(rig, job, rig.path(), "--stop", every="1h").await_first(1).end(signal.SIGTERM)
    assert [Path(one).name for one in saved] == ["snap-000003", "snap-000004"]
    assert not job.alive()
    job.reap()
    assert rig.restore()["location"] == saved[-1]
    rig.assert_unharmed(job)


def test_a_series_does_not_save_the_next_owner_of_the_pid(rig):
    job = rig.job(gpu=0)
    series = Series(rig, job, rig.path(), every="1h").await_first(1)
    series.process.send_signal(signal.SIGSTOP)
    job.end()

    def take_the_pid():
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(job.pid - 1))
        other = rig.start(["sleep", "1000"], ready=0)
        return other.pid == job.pid

    wait_until(take_the_pid, "the PID", interval=0.1)
    series.process.send_signal(signal.SIGCONT)
    assert series.process.wait(30) == 0
    assert len(listed(rig, rig.path())) == 1
    assert Series(rig, job, rig.path()).process.wait(30) == 3
    assert len(listed(rig, rig.path())) == 1


@pytest.mark.job_size("usual")
def test_failed_saves_end_no_series_and_cost_no_snapshot(rig, mount):
    disk, job = mount("200M"), rig.job()
    series = Series(rig, job, disk / "run", "--keep", 1).await_first(1)

    def fill_the_disk():
        with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(1 << 20)):
                pass
        return len(series.results(ok=False)) >= 2

    wait_until(fill_the_disk, "failed saves")
    assert series.results(ok=False)[-1]["error"]["id"] == "no-space"
    rig.ckpt("verify", series.results()[-1]["location"])
    (disk / "filler").unlink()
    series.await_more(1).end()
    rig.assert_unharmed(job)


def test_restore_passes_over_damaged_snapshots(rig):
    job = rig.job()
    Series(rig, job, rig.path(), "--keep", 9).await_first(4).end()
    job.end()
    *_, whole, bad_pack, bad_index, bad_manifest = sorted(rig.path().glob("snap-*"))
    flip(bad_manifest / "manifest.json", 900)
    flip(next(bad_index.glob("*.index")), 100)
    for pack in bad_pack.glob("*.pack"):
        if "shared" not in pack.name:
            pack.write_bytes(os.urandom(pack.stat().st_size))
    restored = rig.restore()
    assert restored["location"] == str(whole)
    assert [(one["location"], one["id"]) for one in restored["passed_over"]] == [
        (str(path), "damaged") for path in (bad_manifest, bad_index, bad_pack)
    ]
    rig.assert_unharmed(job)


def test_damaged_snapshots_never_push_out_the_last_whole_one(rig):
    job, store = rig.job(gpu=0), rig.path("store")
    old, whole, bad_index, bad_manifest = (store / f"snap-00000{n}" for n in range(1, 5))
    for name in (old, whole, bad_index, bad_manifest):
        rig.save(job, to=name)
    flip(next(bad_index.glob("*.index")), 100)
    flip(bad_manifest / "manifest.json", (bad_manifest / "manifest.json").stat().st_size - 200)
    pruned = rig.ckpt("prune", store, "--keep", 1)
    assert [one["location"] for one in pruned["removed"]] == [str(old)]
    assert [one["id"] for one in pruned["warnings"]] == ["unreadable"] * 2
    assert rig.ckpt("check", "--from", store, "--clone")["location"] == str(whole)
    rig.ckpt("delete", bad_manifest, code=3).says("damaged", "by hand")

    (store / "snap-000005").mkdir()
    (store / "snap-000005/notes.txt").write_text("mine")
    saved = Series(rig, job, store, "--keep", 1).await_first(1).end()
    assert saved[0] == str(store / "snap-000006")
    rig.ckpt("prune", store, "--keep", 0)
    assert sorted(store.glob("snap-*")) == [bad_manifest, store / "snap-000005"]


def test_an_empty_manifest_in_a_bucket_does_not_stop_a_series(rig, bucket):
    job = rig.job(gpu=0)
    for name in ("run/snap-000001", "run/snap-000002"):
        rig.save(job, to=bucket.url(name))
    bucket.put("run/snap-000002/manifest.json", b"")
    assert [one["id"] for one in rig.ckpt("list", bucket.url("run"))["warnings"]] == ["unreadable"]
    assert len(rig.ckpt("verify", bucket.url("run"), code=4)["passed_over"]) == 1
    assert Series(rig, job, bucket.url("run")).await_first(1).end()[0].endswith("snap-000003")


def test_labels_that_no_key_opens_give_a_warning(rig):
    key = ["--encrypt-key", rig.path("data-key")]
    rig.ckpt("keygen", key[1])
    rig.save(rig.job(gpu=0), "--label", "a=b", *key, to=rig.path("store/one"))
    asking = ["list", rig.path("store"), "--label", "a=b"]
    assert [one["id"] for one in rig.ckpt(*asking)["warnings"]] == ["key-needed"]
    assert not rig.ckpt(*asking, *key).get("warnings")


def test_a_series_goes_by_its_numbers_among_other_snapshots_too(rig):
    job = rig.job(gpu=0)
    names = [rig.path("store") / name for name in ("snap-000002", "best", "snap-000001")]
    for name in names:
        rig.save(job, to=name)
    assert listed(rig, rig.path("store")) == list(map(str, sorted(names)))
    flip(next(names[0].glob("*.index")), 100)
    other = rig.start(["sleep", "1000"], ready=0)
    assert Series(rig, other, rig.path("store")).process.wait(30) == 3


def test_a_series_takes_only_a_job_that_descends_from_it(rig):
    def refuses(job):
        series = Series(rig, job, rig.path())
        assert series.process.wait(30) == 3 and series.results() == []
        return series.results(ok=False)[0]["error"]["id"]

    job = rig.job(gpu=0)
    rig.save(job, to=rig.path("template"))
    job.end()
    job, twin = (rig.restore_copy(job, "--clone", source=rig.path("template")) for _ in range(2))
    series = Series(rig, job, rig.path(), "--lease", BRIEF, every="1h").await_first(1)
    assert refuses(job) == "in-use"
    series.end()
    anew = rig.job(gpu=0)
    assert refuses(anew) == refuses(twin) == "wrong-job"

    # By way of a snapshot that is not of the series.
    rig.stop(job, to=rig.path("detour"))
    job = rig.restore_copy(job, "--clone", source=rig.path("detour"))
    Series(rig, job, rig.path(), every="1h").await_first(1).end()
    Series(rig, anew, rig.path(), "--force", every="1h").await_first(1).end()
    assert refuses(job) == "wrong-job"


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_series_keeps_its_last_snapshot_with_a_worker_that_has_died(rig, is_watched):
    job = rig.start(script("supervised_job", "worker"))
    wait_until(lambda: job.lines("worker"), "the worker")
    worker = int(job.lines("worker")[0][0])
    # The second save waits for its death, however late that is.
    gate = f"while [ -e {rig.path()}/snap-000001 -a -e /proc/{worker} ]; do sleep 0.01; done"
    series = Series(rig, job, rig.path(), "--keep", 1, "--before", gate, every="500ms")
    series.await_first(1)
    whole = series.results()[-1]["location"] if is_watched else series.end()[-1]
    os.kill(worker, signal.SIGSEGV)
    wait_until(lambda: has_ended(worker), "its death")
    if not is_watched:
        series = Series(rig, job, rig.path(), "--keep", 1)
    newest = series.await_more(3).end()[-1]
    assert listed(rig, rig.path())[0] == whole and newest in listed(rig, rig.path())


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGALRM", "SIGXCPU"])
def test_a_series_says_which_signal_has_ended_it(rig, name):
    series = Series(rig, rig.job(gpu=0), rig.path(), every="1h").await_first(1)
    series.end(signal.Signals[name])
    assert f"the series ends at {name}" in series.log.read_text()


def test_a_job_that_dies_of_the_notice_leaves_no_last_snapshot(rig):
    job = rig.job(gpu=0)
    series = Series(rig, job, rig.path(), "--stop", every="1h").await_first(1)
    series.process.send_signal(signal.SIGSTOP)
    job.end()
    series.process.terminate()
    series.process.send_signal(signal.SIGCONT)
    assert series.process.wait(30) == 6
    assert series.results(ok=False)[-1]["error"]["id"] == "no-last-snapshot"


@pytest.mark.parametrize("place", ["directory", "server", "bucket"], indirect=True)
def test_each_series_in_a_folder_is_listed_pruned_and_deleted_by_its_numbers(rig, place):
    job = rig.job(gpu=0)
    a, b = (Series(rig, job, place(name), "--keep", 9).await_first(2).end() for name in "ab")
    # The newest by its number, and the oldest by the clock.
    rig.ckpt("copy", a[0], a[0][:-2] + "99")
    a, b = listed(rig, place("a")), listed(rig, place("b"))
    rig.save(job, to=place("single"))
    assert listed(rig, place()) == [place("single"), *a, *b]
    assert [one["location"] for one in rig.ckpt("list", place())["series"]] == [*map(place, "ab")]
    rig.ckpt("prune", place(), "--keep", 1)
    rig.ckpt("prune", place("a"), "--keep-within", "0s")
    assert listed(rig, place()) == [place("single"), a[-1], b[-1]] and a[-1].endswith("99")
    assert [one["location"] for one in rig.ckpt("delete", place("a"))["removed"]] == a[-1:]
    # A whole server or bucket is no name at all.
    rig.ckpt("delete", place(), code=2 if "://" in place() else 3)
    rig.ckpt("delete", place(), "--recursive")
    assert listed(rig, place()) == [place("single")] and rig.ckpt("list", place())["series"] == []


def test_prune_does_not_empty_a_series_for_a_neighbour_or_from_the_folder_above(rig):
    job, series = rig.job(gpu=0), rig.path("all/run")
    newest = Series(rig, job, str(series), "--keep", 9).await_first(2).end()[-1]
    rig.save(job, to=series / "best")
    rig.ckpt("prune", series, "--keep", 1)
    assert listed(rig, series) == [str(series / "best"), newest]
    rig.ckpt("prune", series.parent, "--keep", 0)
    assert newest in listed(rig, series)


def test_clones_and_prunes_work_beside_a_running_series(rig, place):
    job = rig.job()
    # In a bucket, nothing holds a removed snapshot open for its reader.
    keep = 20 if place().startswith("s3:") else 1
    series = Series(rig, job, place("run"), "--keep", keep).await_first(1)
    for _ in range(5):
        rig.ckpt("prune", place("run"), "--keep", keep)
        clone = rig.restore_copy(job, "--clone", source=place("run"))
        assert clone.alive()
        clone.end()
    assert series.results(ok=False) == []
    series.end()
    job.check()


def test_labels_choose_what_is_listed_and_pruned(rig, place):
    job, odd = rig.job(gpu=0), 'é "a,b=c" $(x)'
    for name, model in (("d", "llama"), ("c", odd), ("b", "llama"), ("a", "llama")):
        rig.save(job, "--label", f"model={model}", "--label", f"name={name}", to=place(name))
    assert listed(rig, place()) == list(map(place, "dcba"))
    assert listed(rig, place(), "--label", f"model={odd}") == [place("c")]
    assert rig.ckpt("inspect", place("c"))["labels"] == {"model": odd, "name": "c"}

    def pruned(*arguments):
        return [one["location"] for one in rig.ckpt("prune", place(), *arguments)["removed"]]

    assert pruned() == pruned("--keep", 1, "--keep-within", "1d") == []
    assert pruned("--keep", 1, "--dry-run") == list(map(place, "dcb"))
    assert pruned("--keep", 1, "--label", "model=llama") == list(map(place, "db"))
    rig.ckpt("delete", place("c"))
    assert rig.ckpt("delete", place("c"), code=3)["error"]["id"] == "no-snapshot"
    assert listed(rig, place()) == [place("a")]
    rig.ckpt("verify", place("a"))


def test_only_snapshots_that_nothing_needs_are_removed(rig):
    store, job, suspended = rig.path("store"), rig.job(), rig.job()
    for name in ("annotated", "plain"):
        rig.save(job, to=store / name)
    rig.ckpt("suspend", "--pid", suspended.pid, "--to", store / "state")
    (store / "annotated/notes.txt").write_text("mine")
    (store / "data").mkdir()
    (store / "link").symlink_to("annotated")
    for name in ("", "annotated", "state", "data"):
        rig.ckpt("delete", store / name, code=3).says()
    rig.ckpt("prune", store, "--keep", 0, code=None)
    assert sorted(os.listdir(store)) == ["annotated", "data", "link", "state"]
    rig.ckpt("verify", store / "annotated")
    rig.ckpt("resume", "--pid", suspended.pid)
    rig.assert_unharmed(suspended)


@pytest.mark.long
def test_ten_thousand_snapshots_are_listed_and_pruned(rig):
    server = rig.serve(directory=rig.spool / "store")
    rig.save(rig.start(["sleep", "1000"], ready=0), to=rig.spool / "one")
    for number in range(10_000):
        member = server.directory / f"run.snap-{number + 1:06}"
        shutil.copytree(rig.spool / "one", member, copy_function=os.link)
    assert len(listed(rig, server.directory)) == len(listed(rig, server.url("run"))) == 10_000
    rig.ckpt("prune", server.url("run"), "--keep", 9_000)
    rig.ckpt("prune", server.directory, "--keep", 1)
    assert len(listed(rig, server.url("run"))) == 1
