"""What ckpt must see coming, and what it must say."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from harness import process_state, wait_until
from rig import BUILD, CKPT, biggest_pack, flip

pytestmark = [pytest.mark.simulated, pytest.mark.job_size("small")]
FULL = 16 << 30


def assert_untouched(rig, job):
    assert "Lock" not in rig.driver_calls()
    assert "ckpt-agent" not in Path(f"/proc/{job.pid}/maps").read_text()
    rig.assert_unharmed(job)


@pytest.mark.unprivileged
@pytest.mark.parametrize(
    "words",
    [
        ["frobnicate"],
        ["frobnicate", "--help"],
        ["save", "--pid", "1"],
        ["save", "--pid", "one", "--to", "x"],
        ["save", "--pid", "0", "--to", "x"],
        ["save", "--pid", "99999999999", "--to", "x"],
        ["verify", "x", "--host-mem", "lots"],
        ["verify", "x", "--engine", "fast"],
        ["suspend", "--pid", "1", "--to", "x", "--keep-buffer"],
    ],
)
def test_wrong_usage_exits_2(rig, words):
    rig.ckpt(*words, code=2).says("ckpt: error:")


@pytest.mark.parametrize("command", ["save", "suspend", "resume", "status", "recover"])
def test_a_wrong_pid_is_named(rig, command):
    to = ["--to", rig.path()] * (command == "save")
    rig.ckpt(command, "--pid", 4194303, *to, code=3).says("no process 4194303")
    rig.assert_tidy()


@pytest.mark.unprivileged
@pytest.mark.parametrize("command", [["restore", "--from"], ["inspect"], ["verify"]])
def test_a_missing_snapshot_is_named(rig, command):
    rig.ckpt(*command, rig.path(), code=3).says(f"no snapshot at {rig.path()}")


@pytest.mark.parametrize("occupant", ["file", "other files", "snapshot", "snapshot and more"])
def test_an_occupied_destination_is_left_alone(rig, occupant):
    if occupant.startswith("snapshot"):
        rig.save(rig.job(gpu=0))
    precious = rig.path() if occupant == "file" else rig.path() / "notes.txt"
    if occupant != "snapshot":
        precious.parent.mkdir(exist_ok=True)
        precious.write_text("mine")
    job = rig.job()
    force = ["--force"] * (occupant != "snapshot")
    assert len(rig.save(job, *force, code=3).says(str(rig.path()))["blockers"]) == 1
    assert occupant == "snapshot" or precious.read_text() == "mine"
    assert_untouched(rig, job)


def test_missing_privileges_are_named(rig):
    job = rig.job()
    drop = ["setpriv", "--bounding-set=-sys_ptrace,-sys_admin", "--inh-caps=-all"]
    assert len(rig.save(job, prefix=drop, code=3).says("CAP_SYS_PTRACE", "sudo")["blockers"]) == 1
    assert_untouched(rig, job)


@pytest.mark.parametrize("state", ["missing", "old"])
def test_a_missing_or_old_criu_is_named(rig, state):
    job = rig.job()
    criu = rig.path("criu")
    if state == "old":
        criu.write_text("#!/bin/sh\necho Version: 3.17.1\n")
        criu.chmod(0o755)
    refusal = rig.save(job, env={"CKPT_CRIU": criu}, code=3)
    refusal.says("3.17.1" if state == "old" else "missing", "4.2 or newer")
    assert len(refusal["blockers"]) == 1
    assert_untouched(rig, job)


@pytest.mark.job_size("usual")
def test_a_destination_that_is_plainly_too_small_is_refused(rig, mount):
    job = rig.job()
    rig.save(job, "--host-mem", "1M", to=mount("8M") / "snap", code=3).says("free")
    assert_untouched(rig, job)


UNDUMPABLE_JOB = """
import ctypes, os, sys, tempfile, time
if sys.argv[1] == "io_uring":
    assert ctypes.CDLL(None).syscall(425, 4, ctypes.create_string_buffer(120)) > 0
else:
    file = tempfile.TemporaryFile(buffering=0)
    file.write(bytes(1 << 16))
print(os.getpid(), "ready", flush=True)
time.sleep(600)
"""


def test_check_lists_every_blocker_with_its_pid_and_remedy(rig):
    job = rig.start([sys.executable, "-c", UNDUMPABLE_JOB, "io_uring"])
    blockers = rig.ckpt("check", "--pid", job.pid, "--to", job.log, "--criu", "/none", code=3)[
        "blockers"
    ]
    for word, blocker in zip(["CRIU", "io_uring", "not a directory"], blockers, strict=True):
        assert word in blocker["message"]
        assert blocker["remedy"]
    assert [blocker.get("pid") for blocker in blockers] == [None, job.pid, None]
    assert rig.ckpt("check", "--pid", rig.job().pid, "--to", rig.path())["blockers"] == []


def test_when_criu_fails_its_telling_line_is_quoted(rig):
    job = rig.start([sys.executable, "-c", UNDUMPABLE_JOB, "deleted file"])
    criu = rig.wrap_criu('[[ $1 != dump ]] || set -- "$@" --ghost-limit 1K')
    rig.save(job, "--stop", *criu, code=1).says("Can't dump ghost file")
    wait_until(lambda: process_state(job.pid) == "S", "the job to sleep on")
    rig.assert_tidy()


def test_a_stopped_job_is_refused_and_stays_stopped(rig):
    job = rig.job()
    os.kill(job.pid, signal.SIGSTOP)
    wait_until(lambda: process_state(job.pid) == "T", "the job to stop")
    rig.save(job, code=3).says("SIGSTOP", "kill -CONT")
    rig.ckpt("suspend", "--pid", job.pid, code=3).says("SIGSTOP")
    assert rig.ckpt("status", "--pid", job.pid)["processes"][0]["state"] == "stopped"
    os.kill(job.pid, signal.SIGCONT)
    assert_untouched(rig, job)


def test_a_job_stopped_while_suspended_is_refused_until_continued(rig):
    job = rig.job()
    rig.ckpt("suspend", "--pid", job.pid)
    os.kill(job.pid, signal.SIGSTOP)
    wait_until(lambda: process_state(job.pid) == "T", "the job to stop")
    rig.ckpt("resume", "--pid", job.pid, code=3).says("SIGSTOP")
    os.kill(job.pid, signal.SIGCONT)
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.parametrize("command", ["save", "suspend"])
@pytest.mark.parametrize("obstacle", ["kernel", "managed"])
def test_what_the_driver_refuses_is_undone(rig, command, obstacle):
    job = rig.job(children=2, managed=int(obstacle == "managed"))
    if obstacle == "kernel":
        rig.set("busy")
    arguments = ["--to", rig.path(), "--lock-timeout", "100ms", "--engine", "stream"]
    failure = rig.ckpt(command, "--pid", job.pid, *arguments, code=1)
    failure.says("--lock-timeout" if obstacle == "kernel" else "managed")
    assert not rig.path().exists()
    rig.assert_unharmed(job)


def test_a_long_wait_says_what_it_is_for_and_excludes_other_commands(rig):
    job = rig.job()
    rig.set("busy")
    saving = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), "--engine", "stream")
    assert "waiting for the driver to let the job's GPU work finish" in saving.stderr.readline()
    rig.ckpt("suspend", "--pid", job.pid, code=3).says("another ckpt command")
    (rig.gpu / "busy").unlink()
    assert saving.wait(30) == 0


@pytest.mark.parametrize("command", ["resume", "restore"])
@pytest.mark.job_size("usual")
def test_a_full_gpu_is_refused_before_the_driver_is_asked(rig, command):
    job = rig.job()
    if command == "restore":
        rig.stop(job, "--engine", "stream")
    else:
        rig.ckpt("suspend", "--pid", job.pid, "--engine", "stream")
    again = [command, *(["--from", rig.path()] if command == "restore" else ["--pid", job.pid])]
    rig.set("occupied", FULL - (47 << 20))  # enough for what NVML says that the job holds
    rig.ckpt(*again, code=3).says("47.0 MiB of GPU memory free", "--wait-gpu")
    assert "Restore" not in rig.driver_calls()
    threading.Timer(0.5, rig.set, ["occupied", 0]).start()
    rig.ckpt(*again, "--wait-gpu", "20s")
    rig.assert_unharmed(job)


@pytest.mark.job_size("usual")
def test_a_gpu_too_full_to_return_to_is_not_left(rig):
    job = rig.job()
    rig.set("occupied", FULL - (54 << 20))
    rig.ckpt("suspend", "--pid", job.pid, code=3).says("so full")
    assert_untouched(rig, job)


@pytest.mark.parametrize("host_mem", ["1G", "0"])
def test_losing_the_gpu_during_a_plain_save_keeps_snapshot_and_job(rig, host_mem):
    job = rig.job()
    rig.set("occupy-after-checkpoint", FULL)
    rig.save(job, "--engine", "stream", "--host-mem", host_mem, code=5).says("ckpt recover")
    rig.ckpt("verify", rig.path())
    rig.ckpt("recover", "--pid", job.pid, code=5)
    assert "Restore" not in rig.driver_calls()
    rig.set("occupied", 0)
    for _ in range(2):
        rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.parametrize("command", ["save", "resume", "restore"])
def test_a_failed_unlock_is_never_a_success(rig, command):
    job = rig.job(children=2)
    arguments = ["--pid", job.pid]
    if command == "save":
        arguments += ["--to", rig.path(), "--engine", "stream"]
    elif command == "resume":
        rig.ckpt("suspend", *arguments)
    else:
        rig.stop(job)
        arguments = ["--from", rig.path()]
    rig.set("fail-Unlock", 999)
    rig.ckpt(command, *arguments, code=5 if command == "resume" else 1).says("Unlock")
    if command == "restore":
        assert [process_state(pid) for pid in job.pids] == [""] * 3
        rig.restore()
    if command == "resume":
        states = [p["state"] for p in rig.ckpt("status", *arguments)["processes"]]
        assert sorted(states) == ["locked", "no-cuda", "running"]
        rig.ckpt("recover", *arguments)
    rig.assert_unharmed(job)


@pytest.mark.parametrize("command", ["save", "suspend"])
@pytest.mark.job_size("usual")
def test_when_one_process_dies_the_others_are_released(rig, command):
    job = rig.job(children=2)
    victim = job.pids.pop()
    fault = {"FAULT": "job", "FAULT_PID": victim, "FAULT_AT": "pwrite:3"}
    arguments = ["--to", rig.path(), "--io", "sync", "--engine", "stream"]
    rig.set("copy-delay-us", 5000)
    rig.ckpt(command, "--pid", job.pid, *arguments, fault=fault, code=6).says(str(victim))
    rig.assert_unharmed(job)
    job.pids.append(victim)


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.job_size("usual")
def test_any_damaged_file_is_named_and_no_process_is_left(rig):
    job = rig.job()
    rig.save(job, to=rig.path("other"))
    rig.stop(job, to=rig.path("good"))
    log = job.log.read_text()

    def swap(path):
        shutil.copy(max(rig.path("other").glob("*" + path.suffix), key=os.path.getsize), path)

    flips = [lambda p, part=part: flip(p, int(p.stat().st_size * part)) for part in (0, 0.3, 0.95)]
    for name in sorted(os.listdir(rig.path("good"))):
        for harm in (*flips, cut, swap, Path.unlink):
            shutil.rmtree(rig.path(), ignore_errors=True)
            shutil.copytree(rig.path("good"), rig.path())
            harm(rig.path() / name)
            # Another snapshot's manifest is sound in itself, and names files that are not there.
            named = ".index" if (name, harm) == ("manifest.json", swap) else name
            rig.ckpt("verify", rig.path(), code=4).says(named)
            rig.restore(code=4).says(named)
            assert process_state(job.pid) == ""
    assert job.log.read_text() == log
    rig.assert_tidy()


def test_a_job_does_nothing_until_its_last_chunk_has_passed(rig):
    job = rig.job(gpu="400M", children=1)
    rig.stop(job, "--compress", "never")
    log = job.log.read_text()
    flip(biggest_pack(rig.path()), 310 << 20)
    rig.set("copy-delay-us", 5000)
    rig.restore(code=4)
    assert job.log.read_text() == log
    assert [process_state(pid) for pid in job.pids] == ["", ""]


def test_an_unknown_version_exits_4(rig):
    rig.save(rig.job(gpu=0))
    manifest = rig.path() / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    rig.restore(code=4).says("manifest.json", "version 3")


@pytest.mark.parametrize(("control", "old"), [("name", "Simulated GPU"), ("driver", "580.0.sim")])
def test_another_chip_or_driver_is_refused_with_both_values(rig, control, old):
    rig.stop(rig.job())
    rig.set(control, "Newfangled")
    rig.restore(code=3).says(old, "Newfangled")
    rig.ckpt("check", "--from", rig.path(), code=3).says(old, "Newfangled")


def test_another_cpu_is_refused_with_both_values(rig):
    rig.stop(rig.job(gpu=0))
    rig.path("cpuinfo").write_text("model name\t: Pentium\nflags\t\t: sse\n")
    script = f'mount --bind {rig.path("cpuinfo")} /proc/cpuinfo && exec "$@"'
    refusal = rig.restore(prefix=["unshare", "--mount", "sh", "-c", script, "-"], code=3)
    refusal.says("Pentium", rig.ckpt("inspect", rig.path())["host"]["cpu"], "sse2")


def test_a_running_original_is_explained(rig):
    job = rig.job()
    rig.save(job)
    rig.restore(code=3).says(f"PID {job.pid} is taken", "sample_job")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("weakness", ["owner", "directory mode", "pack mode"])
def test_a_snapshot_that_another_user_could_have_written_is_refused(rig, weakness):
    rig.stop(rig.job(gpu=0))
    if weakness == "owner":
        os.chown(rig.path() / "manifest.json", 12345, -1)
    else:
        (rig.path() if weakness == "directory mode" else biggest_pack(rig.path())).chmod(0o720)
    remedy = rig.restore(code=3).says("another user")["error"]["remedy"]
    rig.ckpt("verify", rig.path())
    subprocess.run(remedy.partition("run: ")[2], shell=True, check=True)
    rig.restore()


def test_control_characters_stay_text(rig):
    odd = "a\x1b[2J\n--stream\t\\x41 é\udcff"
    program = rig.path(odd)
    shutil.copy(BUILD / "bin/sample_job", program)
    with rig.path(odd + ".log").open("ab") as log:
        job = rig.start([program, "--gpu-mem", "8M"], stderr=log)
    snapshot = rig.path(odd + ".snap")
    rig.stop(job, to=snapshot)
    for command in (["inspect", snapshot], ["inspect", snapshot, "--json"], ["verify", snapshot]):
        text = subprocess.run([CKPT, *command], capture_output=True, check=True).stdout.decode()
        assert "x1b[2J" in text
        assert "é" in text
        assert all(line.isprintable() for line in text.split("\n"))
    rig.restore(source=snapshot)
    job.check()
    assert os.readlink(f"/proc/{job.pid}/fd/2") == f"{rig.path(odd)}.log"


GROWING_JOB = """
import ctypes, os, signal, time
cuda = ctypes.CDLL("libcuda.so.1")
handle = ctypes.byref(ctypes.c_uint64())
cuda.cuInit(0); cuda.cuDevicePrimaryCtxRetain(handle, 0); cuda.cuCtxSetCurrent(handle._obj)
def grow(*_):
    cuda.cuMemAlloc_v2(handle, ctypes.c_size_t(100 << 20))
    print(os.getpid(), "check passed", flush=True)
signal.signal(signal.SIGUSR1, grow)
print(os.getpid(), "ready", flush=True)
while True: time.sleep(1)
"""


def test_room_is_judged_by_what_the_job_held_when_it_was_locked(rig):
    job = rig.start([sys.executable, "-c", GROWING_JOB])
    rig.set("busy")
    suspending = rig.spawn("suspend", "--pid", job.pid, "--engine", "stream")
    wait_until(lambda: "Lock" in rig.driver_calls(), "the lock to be asked for")
    job.check()
    (rig.gpu / "busy").unlink()
    assert suspending.wait(30) == 0
    rig.set("occupied", FULL - (60 << 20))
    rig.ckpt("resume", "--pid", job.pid, code=3).says("needs 121")


def test_room_is_checked_even_if_nvml_lists_no_process(rig):
    job = rig.job(gpu="100M")
    rig.set("hide-processes")
    rig.ckpt("suspend", "--pid", job.pid, "--engine", "stream")
    rig.set("occupied", FULL - (60 << 20))
    rig.ckpt("resume", "--pid", job.pid, code=3).says("GPU memory free")


def test_an_earlier_death_and_a_failed_resume_do_not_cost_the_survivor(rig):
    job = rig.job(children=2)
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    victim = job.pids.pop()
    os.kill(victim, signal.SIGKILL)
    no_journal = {"FAULT": "ENOSPC", "FAULT_PATH": rig.state, "FAULT_AT": "rename:1"}
    rig.ckpt("resume", "--pid", job.pid, fault=no_journal, code=1)
    rig.ckpt("resume", "--pid", job.pid, code=6).says(str(victim))
    rig.assert_unharmed(job)
    job.pids.append(victim)


def test_a_snapshot_that_cannot_be_read_back_replaces_nothing(rig):
    job = rig.job()
    rig.save(job)
    before = rig.ckpt("inspect", rig.path())["id"]
    unreadable = {"FAULT": "EIO", "FAULT_PATH": rig.root, "FAULT_AT": "pread:3"}
    rig.save(job, "--force", "--host-mem", "0", "--io", "sync", fault=unreadable, code=1)
    assert rig.ckpt("inspect", rig.path())["id"] == before
    rig.assert_unharmed(job)


def test_a_place_that_restore_would_not_trust_is_refused(rig, mount):
    job = rig.job()
    shared = mount("256M")
    shared.chmod(0o1777)
    rig.save(job, "--stop", to=shared, code=3).says("another user")
    rig.ckpt("check", "--to", shared, code=3).says("another user")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("command", ["save", "suspend", "check"])
def test_a_snapshot_does_not_replace_the_jobs_own_directory(rig, command):
    rig.path().mkdir()
    job = rig.start(rig.sample_command(), cwd=rig.path())
    rig.ckpt(command, "--pid", job.pid, "--to", rig.path(), code=3).says("is using the directory")
    assert rig.path().samefile(f"/proc/{job.pid}/cwd")


def test_a_peer_without_its_scheme_and_a_stream_in_a_file_get_a_hint(rig):
    job = rig.job(gpu=0)
    for text, warns in (("node2:7070/x", True), ("tcp:/node2:7070/x", True), ("14:30/x", False)):
        assert ("tcp://HOST" in rig.save(job, to=text, cwd=rig.root).stderr) == warns
    rig.ckpt("inspect", job.log, code=3).says("- <FILE")


def test_a_bad_pidfile_is_refused_before_the_job_runs(rig):
    rig.stop(rig.job(gpu=0))
    rig.restore("--pidfile", rig.path("no/such/dir"), code=3).says("no/such/dir")
