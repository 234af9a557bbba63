import json
import os
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import pytest

from harness import PATIENCE, number_in, process_state, wait_until
from rig import BUILD, CKPT, biggest_pack, flip

pytestmark = [pytest.mark.simulated, pytest.mark.job_size("small")]


def beats(job):
    return [int(row[2]) for row in job.lines("beat") if row[0] == str(job.pid)]


@pytest.mark.parametrize("engine", ["stream", "driver"])
@pytest.mark.job_size("usual")
def test_a_stopped_job_carries_on_after_restore(rig, engine):
    job = rig.job()
    saved = rig.stop(job, "--engine", engine)
    assert saved["engine"] == engine
    assert saved["raw_bytes"] > 48 << 20
    assert list(rig.gpu.glob("dev/*-vram-*")) == []

    assert rig.restore()["pid"] == job.pid
    rig.assert_unharmed(job)
    assert beats(job) == list(range(1, len(beats(job)) + 1))


@pytest.mark.parametrize("engine", ["stream", "driver"])
@pytest.mark.parametrize("host_mem", ["1G", "1M"])
@pytest.mark.job_size("usual")
def test_a_plain_save_leaves_the_job_running_and_restores_twice(rig, engine, host_mem):
    job = rig.job()
    saved = rig.save(job, "--engine", engine, "--host-mem", host_mem)
    assert ("write" in saved["phases"]) == (host_mem == "1G")
    assert ("stays paused" in saved.stderr) == (host_mem == "1M")
    rig.assert_unharmed(job)
    before = {file.name: file.read_bytes() for file in rig.path().iterdir()}
    for _ in range(2):
        job.end()
        rig.restore()
        job.check()
    assert {file.name: file.read_bytes() for file in rig.path().iterdir()} == before


@pytest.mark.job_size("usual")
def test_with_a_spool_the_job_runs_while_storage_finishes(rig):
    job = rig.job()
    saving = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), "--io", "sync", "--threads", 1,
                       fault={"FAULT_SLOW_US": 2_000_000, "FAULT_PATH": rig.root})  # fmt: skip
    wait_until(lambda: list(rig.root.glob(".ckpt-partial-*/*.pack")), "writing to begin")
    job.check()
    assert saving.poll() is None
    assert not rig.path().exists()
    saving.communicate()
    assert saving.returncode == 0


def test_a_job_without_cuda_needs_no_driver(rig):
    del rig.env["LD_LIBRARY_PATH"]
    job = rig.job(gpu=0)
    assert rig.stop(job)["engine"] == "none"
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.parametrize("flags", [["--stop"], ["--host-mem", "0"]])
def test_a_slow_sink_never_tears_pages_that_the_job_restamps(rig, flags):
    job = rig.job(gpu=0, host="160M")
    rig.save(job, *flags, "--io", "sync", fault={"FAULT_SLOW_US": 150_000})
    job.end()
    rig.restore()
    seen = len(beats(job))
    wait_until(lambda: len(beats(job)) > seen + 2, "a round of stamps")
    job.check()


def test_all_cuda_children_are_found_from_their_parent(rig):
    job = rig.job(children=2)
    rig.save(job, to=rig.path("plain"))
    job.check()
    rig.stop(job)
    kinds = [stream["kind"] for stream in rig.ckpt("inspect", rig.path())["streams"]]
    assert kinds.count("gpu-image") == 2
    rig.restore()
    rig.assert_unharmed(job)


def test_a_restored_job_can_be_saved_again_by_either_engine(rig):
    job = rig.job()
    for engine in ("stream", "driver", "stream"):
        rig.stop(job, "--force", "--engine", engine)
        rig.restore()
    rig.assert_unharmed(job)


def test_the_driver_may_read_its_image_in_any_order(rig):
    job = rig.job(gpu="200M")
    rig.stop(job)
    rig.set("restore-backwards")
    rig.restore()
    job.check()


def test_streaming_keeps_the_image_out_of_the_job(rig):
    job = rig.job(gpu="600M")
    status = f"/proc/{job.pid}/status"
    saving = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), "--host-mem", "0")
    peak = 0
    while saving.poll() is None:
        peak = max(peak, number_in(status, "RssAnon") + number_in(status, "RssShmem"))
    assert saving.returncode == 0
    assert peak < 200 << 10


def test_the_driver_is_initialised_once_per_command(rig):
    job = rig.job(children=2)
    before = rig.driver_calls().count("cuInit")
    rig.save(job, "--engine", "stream")
    assert rig.driver_calls().count("cuInit") == before + 1


SHARED_MEMORY_JOB = """
import mmap, os, signal, time
data = os.urandom(3 << 20)
memfd = os.memfd_create("m"); os.ftruncate(memfd, 4 << 20)
own = os.open(os.readlink("/proc/self/exe"), os.O_RDONLY)
maps = [mmap.mmap(-1, len(data)), mmap.mmap(memfd, len(data), offset=1 << 20)]
for memory in maps: memory[:] = data
zeroed = mmap.mmap(own, 0, flags=mmap.MAP_PRIVATE); zeroed[:] = bytes(len(zeroed))
def check(*_):
    good = all(memory[:] == data for memory in maps) and not any(zeroed[:].strip(b"\\0"))
    print(os.getpid(), "check", "passed" if good else "FAILED", flush=True)
signal.signal(signal.SIGUSR1, check)
print(os.getpid(), "ready", flush=True)
while True: time.sleep(1)
"""


def test_shared_memory_and_zeroed_file_pages_come_back(rig):
    job = rig.start([sys.executable, "-c", SHARED_MEMORY_JOB])
    rig.stop(job)
    rig.restore()
    job.check()


@pytest.mark.parametrize(("denied", "notice"), [("uring", "io_uring"), ("direct", "O_DIRECT")])
@pytest.mark.job_size("usual")
def test_a_denied_fast_path_falls_back_and_says_so_once(rig, denied, notice):
    job = rig.job()
    assert rig.stop(job, fault={"FAULT_DENY": denied}).stderr.count(notice) == 1 + (
        denied == "uring"
    )
    assert rig.ckpt("verify", rig.path(), fault={"FAULT_DENY": denied}).stderr.count("ckpt:") == 1
    rig.restore()
    job.check()


@pytest.mark.job_size("usual")
def test_o_direct_that_is_refused_only_at_the_first_use_is_given_up(rig):
    job = rig.job()
    assert rig.stop(job, fault={"FAULT_DENY": "late"}).stderr.count("O_DIRECT") == 1
    rig.restore()
    job.check()


def test_io_uring_on_demand_is_refused_where_it_is_denied(rig):
    job = rig.job()
    rig.save(job, "--io", "uring", fault={"FAULT_DENY": "uring"}, code=3).says("seccomp")


def test_auto_uses_the_driver_engine_if_the_self_test_fails_and_remembers(rig):
    rig.set("driver", "590.touchy")
    rig.set("touch-image")
    job = rig.job()
    first = rig.save(job)
    assert first["engine"] == "driver"
    assert "touches its image directly" in first.stderr
    inits = rig.driver_calls().count("cuInit")
    assert rig.save(job, "--force")["engine"] == "driver"
    assert rig.driver_calls().count("cuInit") == inits + 1
    rig.assert_unharmed(job)


@pytest.mark.job_size("usual")
def test_a_self_test_that_cannot_run_is_not_held_against_the_driver(rig):
    rig.set("driver", "590.crowded")
    job = rig.job()
    rig.set("total", 72 << 20)
    assert "could not run" in rig.save(job).stderr
    rig.set("total", 1 << 30)
    assert rig.save(job, "--force")["engine"] == "stream"


def test_a_later_release_replaces_the_agent_inside_a_snapshot(rig):
    job = rig.job()
    rig.stop(job)
    # Another agent, as far as anyone can tell: the compiler's note in it differs.
    tree = rig.path("next")
    (tree / "bin").mkdir(parents=True)
    (tree / "libexec").symlink_to(BUILD / "libexec")
    (tree / "bin/ckpt").write_bytes(CKPT.read_bytes().replace(b"GCC: (", b"gcc: ("))
    (tree / "bin/ckpt").chmod(0o755)
    subprocess.run([tree / "bin/ckpt", "restore", "--from", rig.path()], env=rig.env, check=True)
    job.check()
    maps = Path(f"/proc/{job.pid}/maps").read_text().split()
    assert len({word for word in maps if "ckpt-agent-" in word}) == 2
    rig.save(job, "--force")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("where", ["mount point", "no exchange", "symlink", "empty"])
def test_any_empty_directory_will_do_and_force_replaces_whole(rig, mount, where):
    job = rig.job()
    target = mount("256M", ext4=True) if where == "mount point" else rig.path("real")
    target.mkdir(exist_ok=True)
    rig.path().symlink_to(target)
    to = f"{rig.path() if where == 'symlink' else target}/"
    fault = {"FAULT_DENY": "exchange"} if where == "no exchange" else None
    rig.save(job, to=to)
    rig.save(job, "--force", to=to, fault=fault)
    rig.ckpt("verify", target)
    identity = rig.ckpt("inspect", target)["id"]
    others = {f.name for f in target.iterdir() if not f.name.startswith(identity)}
    assert others - {"lost+found"} == {"manifest.json"}
    rig.assert_unharmed(job)


def test_snapshots_are_owner_only(rig):
    rig.save(rig.job(), to=rig.path("new/parent/snap"), umask=0)
    snapshot = rig.path("new/parent/snap")
    assert {file.stat().st_mode & 0o77 for file in [snapshot, *snapshot.iterdir()]} == {0}


def read_until(fd, phrase):
    text = b""
    while phrase not in text:
        assert select.select([fd], [], [], 20)[0], text
        text += os.read(fd, 65536)
    return text


@pytest.mark.parametrize("kind", ["pipe", "socket", "terminal", "own session", "shell job"])
def test_output_follows_the_restoring_command(rig, kind):
    command = rig.sample_command()
    if kind == "pipe":
        ours, theirs = os.pipe()
    elif kind == "socket":
        ours, theirs = (end.detach() for end in socket.socketpair())
    else:
        ours, theirs = pty.openpty()
    rig.callback(os.close, ours)
    streams = {"stdout": theirs, "stderr": theirs}
    if kind in ("own session", "shell job"):
        shell = ["sh", "-c", '"$@"; exit', "-"] * (kind == "shell job")
        command = ["setsid", "--ctty", *shell, *command]
        streams |= {"stdin": theirs, "start_new_session": False}
    job = rig.start(command, ready=0, **streams)
    os.close(theirs)
    job.pid = int(read_until(ours, b"beat").split()[0])
    job.pids = [job.pid]
    rig.stop(job)

    with job.log.open("ab") as log:
        log.write(b"kept\n")
        log.flush()
        restoring = rig.spawn("restore", "--from", rig.path(), "-q", stdout=log, stderr=log)
        assert restoring.wait() == 0, job.log.read_text()
    job.check()
    assert job.log.read_text().startswith("kept\n")


def test_a_log_that_grew_continues_at_its_end_unless_redirected(rig):
    job = rig.job()
    rig.stop(job)
    with job.log.open("a") as log:
        log.write("written meanwhile\n")
    before = job.log.read_text()
    rig.restore()
    job.check()
    assert job.log.read_text().startswith(before)

    job.end()
    job.log.unlink()
    old_log, job.log = job.log, rig.path("elsewhere.log")
    rig.restore("--stdout", job.log, "--stderr", rig.path("errors.log"))
    job.check()
    assert not old_log.exists()


def test_wait_forwards_signals_and_returns_the_jobs_status(rig):
    job = rig.job()
    rig.stop(job)
    pid_file = rig.path("job.pid")
    waiting = rig.spawn("restore", "--from", rig.path(), "--wait", "--pidfile", pid_file)
    assert int(waiting.stdout.readline()) == job.pid == int(pid_file.read_text())
    job.check()
    waiting.send_signal(signal.SIGTERM)
    assert waiting.wait(60) == 128 + signal.SIGTERM
    assert process_state(job.pid) == ""
    assert rig.spawn("restore", "--from", rig.path("none"), "--wait").wait() == 125


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(rig):
    job = rig.job(gpu="100M")
    # So slow that the GPU is the limit on a busy host too.
    rig.set("copy-delay-us", 150_000)
    ours, theirs = pty.openpty()
    saving = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), stderr=theirs)
    assert b"iB/s, " in read_until(ours, b"s left")
    # On a busy host it draws more than a terminal holds that nobody reads.
    while saving.poll() is None:
        if select.select([ours], [], [], 0.05)[0]:
            os.read(ours, 65536)
    assert "limited by gpu" in saving.communicate()[0]
    rig.set("copy-delay-us", 10_000)
    assert rig.save(job, "--force").stderr == ""
    os.close(ours)
    os.close(theirs)


@pytest.mark.job_size("usual")
def test_the_trace_has_a_track_per_stage_and_counters(rig):
    rig.save(rig.job(), "--trace", rig.path("trace.json"))
    events = json.loads(rig.path("trace.json").read_text())["traceEvents"]
    tracks = {e["pid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    busy = {tracks[e["pid"]] for e in events if e["ph"] in "Xb"}
    assert busy == {"steps", "gpu", "criu", "codec", "storage"}
    assert {e["name"] for e in events if e["ph"] == "C"} == {"queue depth", "throughput (GB/s)"}


READING_JOB = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(os.getpid(), "ready", file=sys.stderr, flush=True)
while signal.sigwait([signal.SIGUSR1]):
    print(os.getpid(), "check", sys.stdin.read(), flush=True)
"""


def test_unread_input_survives_and_a_null_output_can_be_redirected(rig):
    theirs, ours = os.pipe()
    os.write(ours, b"passed")
    os.close(ours)
    job = rig.start([sys.executable, "-c", READING_JOB], stdin=theirs, stdout=subprocess.DEVNULL)
    os.close(theirs)
    rig.stop(job)
    rig.restore("--stdout", job.log)
    job.check()


def test_a_save_under_nohup_outlives_the_hangup(rig):
    job = rig.job()
    rig.set("busy")
    arguments = ["save", "--pid", job.pid, "--to", rig.path(), "--engine", "stream"]
    saving = rig.spawn(*arguments, prefix=["nohup"])
    wait_until(lambda: "Lock" in rig.driver_calls(), "the lock to be asked for")
    saving.send_signal(signal.SIGHUP)
    (rig.gpu / "busy").unlink()
    assert saving.wait(30) == 0


def skip_without_cap_sys_resource():
    if not int(Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0], 16) >> 24 & 1:
        pytest.skip("needs CAP_SYS_RESOURCE")


def test_a_job_keeps_its_user(rig):
    job = rig.start(["sleep", "600"], ready=0, user=12345, group=12345, cwd="/")
    rig.save(job, prefix=["setpriv", "--bounding-set=-sys_resource"], code=3).says("SYS_RESOURCE")
    skip_without_cap_sys_resource()
    rig.stop(job)
    rig.restore()
    assert number_in(f"/proc/{job.pid}/status", "Uid") == 12345


@pytest.mark.simulated
@pytest.mark.parametrize("clone", [False, True])
def test_another_users_cuda_job_comes_back(rig, clone):
    skip_without_cap_sys_resource()
    home = Path(tempfile.mkdtemp(dir="/tmp"))
    rig.callback(shutil.rmtree, home)
    program, *options = rig.sample_command()
    shutil.copy(program, home)
    shutil.copytree(rig.env["LD_LIBRARY_PATH"], home / "lib")
    rig.env |= {"LD_LIBRARY_PATH": str(home / "lib"), "SIM_GPU_DIR": str(home)}
    (home / "dev").mkdir()
    (home / "calls").touch()
    for path in (home, home / "dev", home / "calls"):
        shutil.chown(path, 12345)
    job = rig.start([home / program.name, *options], user=12345, group=12345, cwd=home)
    assert rig.stop(job)["engine"] == "stream"
    copy = rig.restore_copy(job, *["--clone"] * clone)
    copy.check()
    assert number_in(f"/proc/{copy.pid}/status", "Uid") == 12345


def test_ckpts_own_threads_do_not_take_the_jobs_pids(rig):
    job = rig.job()
    rig.stop(job)
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(job.pid - 4))
    rig.restore_copy(job).check()


@pytest.mark.parametrize("tracked", [False, True])
def test_what_a_host_with_many_cores_reads_early_is_checked_too(rig, tracked):
    job = rig.job(tracked, gpu="100M")
    rig.stop(job)
    pack = biggest_pack(rig.path())
    flip(pack, pack.stat().st_size // 3)
    rig.restore("--threads", 8, code=4).says(pack.name)
    flip(pack, pack.stat().st_size // 3)
    rig.restore("--threads", 8, fault={})
    assert sum(call == ["pread", str(pack)] for call in rig.watched_calls()) > 20
    job.check()


def test_a_terminal_that_has_had_ctrl_s_does_not_hold_up_a_save(rig):
    job = rig.job()
    ours, theirs = pty.openpty()
    for fd in (ours, theirs):
        rig.callback(os.close, fd)
    termios.tcflow(theirs, termios.TCOOFF)
    saving = rig.spawn("save", "--verbose", "--pid", job.pid, "--to", rig.path(), stderr=theirs)
    rig.callback(saving.kill)
    saving.communicate(timeout=PATIENCE)
    assert saving.returncode == 0
    rig.assert_unharmed(job)
