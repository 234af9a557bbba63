"""The Python package, from outside a job and from inside one."""

import concurrent.futures
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from harness import script, wait_until
from rig import CKPT, SOURCE, biggest_pack, flip

PACKAGE = SOURCE / "tools/python"
sys.path.insert(0, str(PACKAGE))

import ckpt  # noqa: E402

pytestmark = pytest.mark.job_size("small")


@pytest.fixture(autouse=True)
def environment(rig, monkeypatch):
    rig.env |= {"CKPT_PROGRAM": str(CKPT), "PYTHONPATH": str(PACKAGE)}
    for name, value in rig.env.items():
        monkeypatch.setenv(name, value)
    rig.path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(rig.path("tmp")))
    monkeypatch.chdir(rig.root)


def start(rig, kind, **options):
    return rig.start(script("python_jobs", kind), **options)


def stop(job, to="snap", **options):
    job.note_tree()
    saved = ckpt.save(job.pid, to, stop=True, **options)
    job.reap()
    return saved


def fake_program(rig, text):
    program = rig.path("fake")
    program.write_text(f"#!/bin/sh\n{text}\n")
    program.chmod(0o755)
    return program


@pytest.mark.unprivileged
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_pip_installs_it(rig, origin):
    if origin == "wheel":
        subprocess.run([PACKAGE / "build-wheel.sh", "wheels"], check=True)
        (requirement,) = rig.path("wheels").iterdir()
    else:
        shutil.copytree(PACKAGE, "repository/tools/python")
        git = ["git", "-C", "repository", "-c", "user.name=a", "-c", "user.email=a@example.org"]
        for command in ("init -q", "add .", "commit -qm a"):
            subprocess.run([*git, *command.split()], check=True)
        requirement = f"git+file://{rig.path('repository')}#subdirectory=tools/python"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", requirement], check=True)

    code = "import ckpt, importlib.metadata as m; print(m.version('ckpt'), m.requires('ckpt'))"
    # Without the site's packages, which it must not need.
    printed = subprocess.check_output([sys.executable, "-ES", "-c", code], cwd="site", text=True)
    version = subprocess.check_output([CKPT, "--version"], text=True).split()[1]
    assert printed == f"{version} None\n"
    assert rig.path("site/ckpt/py.typed").exists()


def test_a_job_goes_through_every_verb(rig):
    job = rig.job()
    ckpt.check(job.pid, "snap")
    ckpt.suspend(job.pid, "parked", lock_timeout=timedelta(seconds=20))
    (paused,) = (found for found in ckpt.status() if found.pid == job.pid)
    assert (paused.state, paused.location) == ("suspended", str(rig.path("parked")))
    ckpt.resume(job.pid, gpu=0, wait_gpu=0.5)
    ckpt.recover(job.pid)
    status = ckpt.status(job.pid)
    assert (status.state, [process.pid for process in status.processes]) == ("running", [job.pid])

    saved = stop(job, labels={"epoch": 3})
    assert saved.location == str(rig.path()) and 0 < saved.paused_seconds <= saved.seconds
    ckpt.copy("snap", "copy")
    ckpt.verify("copy")
    ckpt.check(source="copy")
    snapshot = ckpt.inspect("snap")
    assert (snapshot.id, snapshot.labels) == (saved.id, {"epoch": "3"})
    assert abs(datetime.now(UTC) - snapshot.created) < timedelta(minutes=5)
    restored = ckpt.restore("copy", after="exit 9")
    job = rig.adopt(restored.pid, job.log)
    assert (restored.generation, restored.after_status, restored.stdout) == (1, 9, None)
    job.check()

    server = rig.serve("--allow-restore")
    moved = ckpt.migrate(job.pid, server.url(), clone=True, key_file=rig.path("key"))
    rig.adopt(moved.pid, job.log).check()
    assert list(rig.path("tmp").iterdir()) == []


def test_odd_names_and_labels_arrive_as_they_are(rig):
    job = rig.job(gpu=0)
    names = ["-", "--force", "$(touch x); \\x41 'é\"", os.fsdecode(b"\xff")]
    labels = {"note": "--a=b, $HOME \\x41 é"}
    for name in names:
        assert ckpt.save(job.pid, name, labels=labels).location == str(rig.path(name))
        assert ckpt.inspect(name).labels == labels
    listed = ckpt.list(".", labels=labels)
    assert sorted(s.location for s in listed) == sorted(str(rig.path(name)) for name in names)
    assert ckpt.list(".", labels={"note": "other"}) == ()
    for snapshot in listed:
        ckpt.delete(os.path.relpath(snapshot.location))
    assert ckpt.list(".") == ()
    for wrong in ({"labels": {"a=b": "c"}}, {"before": ""}):
        with pytest.raises(ValueError):
            ckpt.save(job.pid, "snap", **wrong)


def test_errors_are_exceptions(rig):
    job = rig.job()
    ckpt.save(job.pid, "snap")
    with pytest.raises(ckpt.Refused) as caught:
        ckpt.restore("snap")
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is ckpt.Refused and error.exit_code == 3
    assert error.id and error.blockers[0].id and "--clone" in error.remedy
    assert error.message in str(error) and error.message in error.stderr

    flip(biggest_pack(rig.path()), 100_000)
    with pytest.raises(ckpt.Damaged):
        ckpt.verify("snap")
    with pytest.raises(ckpt.UsageError, match="--no-such-thing"):
        ckpt.verify("snap", no_such_thing=True)
    assert list(rig.path("tmp").iterdir()) == []


@pytest.mark.unprivileged
def test_each_exit_code_has_its_class(rig):
    result = (
        '{"ok":false,"error":{"id":"a","message":"b","remedy":"c"},"blockers":[],"warnings":[]}'
    )
    names = "Failed UsageError Refused Damaged JobPaused JobDied OutcomeUnknown Error"
    for code, name in enumerate(names.split(), 1):
        with pytest.raises(ckpt.Error) as caught:
            ckpt.check(program=fake_program(rig, f"echo '{result}'; exit {code}"))
        assert (type(caught.value).__name__, caught.value.exit_code) == (name, code)
    for program, expected in (
        (fake_program(rig, "kill -9 $$"), ("no-result", -9)),
        (rig.path("missing"), ("no-program", None)),
    ):
        with pytest.raises(ckpt.Error) as caught:
            ckpt.check(program=program)
        assert (caught.value.id, caught.value.exit_code) == expected


def test_an_interruption_rolls_the_command_back(rig):
    job = rig.job()

    def interrupt():
        wait_until(rig.path("begun").exists, "the hook")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    rig.callback(
        signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler)
    )
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        ckpt.save(job.pid, "snap", stop=True, before="touch begun; exec sleep 60")
    assert not rig.path().exists()
    rig.assert_unharmed(job)


def test_a_job_that_wrote_to_pipes_gets_files(rig):
    reader, writer = os.pipe()
    other_reader, other_writer = os.pipe()
    for descriptor in (reader, writer, other_reader, other_writer):
        rig.callback(os.close, descriptor)
    job = start(rig, "chatter", ready=0, stdout=writer, stderr=other_writer)
    os.read(other_reader, 1)
    stop(job)

    restored = ckpt.restore("snap", after="sleep 0.1")
    job = rig.adopt(restored.pid, job.log)
    for output in (restored.stdout, restored.stderr):
        size = output.stat().st_size
        wait_until(lambda: output.stat().st_size > size, "more output")  # noqa: B023
        output.unlink()
    job.end()

    restored = ckpt.restore("snap", stdout=job.log, stderr=job.log)
    rig.adopt(restored.pid, job.log)
    wait_until(lambda: "chatter" in job.log.read_text(), "output")
    assert (restored.stdout, restored.stderr, list(rig.path("tmp").iterdir())) == (None, None, [])


def test_a_series_is_iterated_pruned_and_restored_with_its_files(rig):
    job = rig.job(gpu=0)
    notes = rig.path("run/notes")
    notes.parent.mkdir()
    notes.write_text("saved")
    with ckpt.series(job.pid, "series", every=0.05, keep=100, files=[notes.parent]) as series:
        saves = [next(series) for _ in range(3)]
    job.check()
    listed = ckpt.list("series")
    assert [(s.location, s.id) for s in listed[:3]] == [(s.location, s.id) for s in saves]
    assert ckpt.prune("series", keep=2, dry_run=True).removed == listed[:-2]
    assert ckpt.prune("series", keep=2).kept == listed[-2:] == ckpt.list("series")

    with ckpt.series(job.pid, "series", every="1h", files=notes.parent) as series:
        last = next(series)
        job.end()
        assert list(series) == []
    flip(Path(last.location, "manifest.json"), 200)
    notes.write_text("changed")
    restored = ckpt.restore("series", restore_files=True)
    rig.adopt(restored.pid, job.log).check()
    assert restored.location == listed[-1].location
    assert [snapshot.location for snapshot in restored.passed_over] == [last.location]
    assert notes in restored.restored_files and notes.read_text() == "saved"
    assert [(file.path, file.to.read_text()) for file in restored.moved_aside] == [
        (notes, "changed")
    ]


def test_only_finish_lets_a_series_stop_its_job(rig):
    job = rig.job(gpu=0)
    with ckpt.series(job.pid, "series", every="1h", stop=True) as series:
        next(series)
    job.check()
    with ckpt.series(job.pid, "series", every="1h", stop=True) as series:
        next(series)
        series.finish()
        (last,) = series
    assert not job.alive() and ckpt.list("series")[-1].id == last.id
    job.reap()
    with pytest.raises(ckpt.Refused), ckpt.series(job.pid, "series", every=1) as series:
        next(series)


@pytest.mark.parametrize("stop", [False, True])
def test_finish_raises_if_the_last_save_failed(rig, stop):
    job = rig.job(gpu=0)
    options = {"every": "1h" if stop else 0.05, "stop": stop, "before": "test ! -e broken"}
    with ckpt.series(job.pid, "series", **options) as series:
        assert isinstance(next(series), ckpt.Saved)
        Path("broken").touch()
        while not stop and isinstance(next(series), ckpt.Saved):
            pass
        with pytest.raises(ckpt.Error) as caught:
            series.finish()
    assert caught.value.id == "hook-failed"
    job.check()


def test_every_process_learns_of_every_restore(rig):
    job = start(rig, "report", ready=2)
    saved = stop(job)
    reports = []

    def restore(**values):
        restored = rig.adopt(ckpt.restore("snap", values=values).pid, job.log, 2)
        wanted = len(reports) + 2
        wait_until(lambda: len(job.lines("restored")) >= wanted, "the callbacks")
        reports[:] = [json.loads(bytes.fromhex(row[2])) for row in job.lines("restored")]
        assert len(reports) == wanted and reports[-1]["values"] == reports[-2]["values"]
        assert reports[-1]["in_a_new_child"] == reports[-1]["generation"]
        return restored, reports[-1]["generation"], reports[-1]["values"]

    job, generation, first = restore(REPLICA=1)
    assert (generation, first["REPLICA"], first["CKPT_SNAPSHOT"]) == (1, "1", saved.id)
    job.end()
    job, generation, second = restore(REPLICA=2, NOTE="a=b é\u2028c")
    assert (generation, second["REPLICA"]) == (1, "2")
    assert second["CKPT_INSTANCE"] != first["CKPT_INSTANCE"]
    stop(job, force=True)
    job, generation, third = restore(REPLICA=3)
    assert (generation, third["REPLICA"], third["NOTE"]) == (2, "3", "a=b é\u2028c")
    assert len({report["sample"] for report in reports}) == 6
    assert job.log.read_text().count("ZeroDivisionError") == 6


def test_a_save_waits_for_the_end_of_a_section(rig):
    job = start(rig, "hold", ready=2)
    with pytest.raises(ckpt.Failed) as caught:
        ckpt.save(job.pid, "snap", lock_timeout=0.2)
    assert caught.value.id == "job-busy"
    with ckpt.series(job.pid, "series", every="1h", lock_timeout=0.2) as series:
        assert next(series).id == "job-busy"

    with concurrent.futures.ThreadPoolExecutor() as pool:
        saving = pool.submit(ckpt.save, job.pid, "snap")
        time.sleep(1)
        rig.path("nest").touch()
        wait_until(lambda: job.lines("nested"), "a nested section")
        time.sleep(0.3)
        assert not saving.done()
        rig.path("leave").touch()
        saving.result()


def test_overlapping_sections_neither_starve_a_save_nor_are_torn(rig):
    job = start(rig, "overlap")
    for generation in "12":
        stop(job, force=True, lock_timeout=10)
        job = rig.adopt(ckpt.restore("snap").pid, job.log)
        wait_until(lambda: [r[2] for r in job.lines("whole")].count(generation) > 8, "sections")  # noqa: B023
    assert job.lines("torn") == []
