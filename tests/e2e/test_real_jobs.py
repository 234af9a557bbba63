"""Jobs are trees of processes with files and sockets, and come back anywhere, again and again."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import descendants, process_state, wait_until
from network import two_nodes
from rig import BUILD, CKPT, REAL_GPU


def devices_of(pid):
    files = [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
    return [f for f in files + Path(f"/proc/{pid}/maps").read_text().split() if "/dev/nvidia" in f]


def namespace_of(pid, kind):
    return os.readlink(f"/proc/{pid}/ns/{kind}")


def test_workers_forked_after_cuda_lose_their_devices_and_no_others_do(rig):
    job = rig.python("forked_workers", ready=2)
    workers = set(descendants(job.pid)) - set(job.pids)
    assert [bool(devices_of(pid)) for pid in workers] == [True, True]
    rig.save(job)
    assert [pid for pid in descendants(job.pid) if devices_of(pid)] == job.pids
    job.check()
    rig.stop(job, "--force")
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("how", "command"), [("fork", "save"), ("exec", "save"), ("exec", "suspend")]
)
def test_a_process_that_starts_during_the_pause_is_seen(rig, how, command):
    job = rig.python("late", rig.path("trigger"), how)
    rig.set("busy")
    to = ["--to", rig.path()]
    pausing = rig.spawn(command, "--pid", job.pid, *to, "--engine", "stream")
    wait_until(lambda: "Lock" in rig.driver_calls(), "the lock to be asked for")
    rig.path("trigger").touch()
    job.wait_ready(2)
    (rig.gpu / "busy").unlink()
    errors = pausing.communicate(timeout=30)[1]
    if how == "fork":
        assert pausing.returncode == 0, errors
        job.end()
        rig.restore()
    else:
        assert pausing.returncode == 1
        assert f"process {job.pids[-1]} started to use CUDA" in errors
        assert "Checkpoint" not in rig.driver_calls()
    rig.assert_unharmed(job)


def test_a_helper_that_only_started_the_driver_is_saved(rig):
    job = rig.python("helper", "cuda", ready=2)
    rig.stop(job)
    rig.restore()
    job.check()


@pytest.mark.gpu
def test_a_helper_with_nvml_open_can_still_use_it(rig):
    job = rig.python("helper", "nvml", ready=2)
    rig.save(job)
    job.check()
    job.end()
    rig.restore()
    job.check()


@pytest.mark.simulated
def test_a_helper_with_nvml_open_is_named_and_keeps_it(rig):
    job = rig.python("helper", "nvml", ready=2)
    rig.save(job, code=3).says(f"process {job.pids[1]} has", "nvmlShutdown")
    assert "Lock" not in rig.driver_calls()
    assert devices_of(job.pids[1])


@pytest.mark.parametrize("command", ["save", "suspend"])
def test_shared_gpu_memory_is_refused_before_the_lock(rig, command):
    job = rig.python("ranks", f"/dev/shm/nccl-{rig.spool.name}", ready=2)
    rig.ckpt(command, "--pid", job.pid, "--to", rig.path(), code=3).says(
        "share GPU memory", "nccl-"
    )
    rig.ckpt(command, "--pid", job.pids[1], "--to", rig.path(), code=3).says(str(job.pid))
    assert "Lock" not in rig.driver_calls()


@pytest.mark.parametrize("how", ["open", "closed", "unopened"])
def test_a_process_that_has_opened_anothers_gpu_memory_is_refused(rig, how):
    job = rig.python("ipc", how, ready=2)
    env = {} if REAL_GPU else {"LD_PRELOAD": BUILD / "sim/libkernel_module.so"}
    if how == "open":
        for command in ("save", "suspend"):
            refused = rig.ckpt(command, "--pid", job.pid, "--to", rig.path(), env=env, code=3)
            refused.says(f"process {job.pids[1]} has opened 4.0", "IPC handles")
        alias = [BUILD / "libexec/ckpt/bin/cuda-checkpoint", "--toggle", "-p", str(job.pids[1])]
        assert subprocess.run(alias, env=rig.environment(env, None), check=False).returncode == 1
    else:
        rig.stop(job, env=env)
        rig.restore()
    rig.assert_unharmed(job)


def test_an_inherited_nvml_descriptor_is_no_sign_of_sharing(rig):
    job = rig.python("nvml_then_fork", ready=2)
    for command in ("suspend", "resume"):
        rig.ckpt(command, "--pid", job.pid)
    job.check()


def test_io_uring_needs_ckpt_run(rig):
    rig.save(rig.python("io_uring"), code=3).says("io_uring", "ckpt run")
    job = rig.python("io_uring", prefix=[CKPT, "run", "--"])
    rig.stop(job)
    rig.restore()
    job.check()


@pytest.mark.unprivileged
def test_run_passes_its_words_on_and_names_a_missing_command():
    def run(*words):
        return subprocess.run([CKPT, "run", *words], capture_output=True, text=True, check=False)

    assert run("sh", "-c", 'echo "$0" "$1"', "--json", "--").stdout == "--json --\n"
    assert run("--", "no-such-program").returncode == 127
    assert run().returncode == run("--json", "true").returncode == 2


@pytest.fixture
def sharing(rig):
    directory = rig.spool.with_name(rig.spool.name + "-job")
    semaphore = directory.with_name("sem." + directory.name)
    rig.callback(shutil.rmtree, directory, ignore_errors=True)
    rig.callback(semaphore.unlink, missing_ok=True)
    job = rig.python("shared_memory", directory)
    job.check()
    return job, directory, semaphore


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


@pytest.mark.parametrize("change", ["missing", "mode", "longer", "edited", "edited in the middle"])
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
    elif change == "mode":
        path.chmod(0o751)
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


def test_a_file_that_lives_on_under_another_name_is_refused(rig):
    rig.path("a").write_text("data")
    os.link(rig.path("a"), rig.path("b"))
    job = rig.python("holding", rig.path("a"))
    rig.path("a").unlink()
    rig.save(job, "--stop", code=3).says(str(rig.path("a")), "another link")


def ask(client, line):
    client.settimeout(10)
    client.sendall(line + b"\n")
    return client.makefile("rb").readline().strip()


def test_a_server_accepts_again_keeps_inner_connections_and_loses_outer_ones(rig):
    job = rig.python("server", rig.path("socket"), ready=2)
    address = ("127.0.0.1", int(job.lines("port")[0][2]))
    with socket.create_connection(address) as client:
        assert ask(client, b"one") == b"unread"
        rig.save(job)
        assert ask(client, b"two") == b"ONE"
        rig.stop(job, "--force")
        with contextlib.suppress(ConnectionResetError):
            assert client.recv(1) == b""
    for _ in range(2):
        closed = len(job.lines("closed"))
        rig.restore()
        wait_until(lambda: len(job.lines("closed")) > closed, "the outer connection's end")  # noqa: B023
        with socket.create_connection(address) as client:
            assert ask(client, b"three") == b"TWO"
            assert ask(client, b"four") == b"THREE"
        wait_until(lambda: len(job.lines("closed")) > closed + 1, "the client's end")  # noqa: B023
        job.check()
        job.end()
    with socket.create_server(address):
        rig.restore(code=3).says(f"port {address[1]}", "in use")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_closed_connections_do_not_keep_a_job_from_its_port(rig, address):
    job = rig.python("plain_listener", address)
    for _ in range(2):
        rig.stop(job, "--force")
        rig.ckpt("check", "--from", rig.path())
        assert "waiting" not in rig.restore().stderr
        job.check()


def test_a_clone_has_socket_files_of_its_own_where_they_are_temporary(rig):
    directory = Path(tempfile.mkdtemp(dir="/tmp"))
    rig.callback(shutil.rmtree, directory, ignore_errors=True)
    job = rig.python("server", directory / "socket", ready=2)
    rig.save(job)
    rig.restore(code=3).says("still running", "--clone", str(directory / "socket"))
    clone = rig.restore_copy(job, "--clone")
    for root in (f"/proc/{clone.pid}/root", ""):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(f"{root}{directory}/socket")
            assert ask(client, b"one") == b"unread"
    rig.save(clone, to=rig.path("of the clone"))
    (directory / "data").touch()
    rig.restore("--clone", code=3).says(str(directory / "socket"))
    job.end()
    shutil.rmtree(directory)
    rig.restore()
    job.check()


def test_a_criu_that_cannot_dump_sockets_here_is_refused(rig):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 16):
        pytest.skip("any CRIU can, on this kernel")
    rig.path("criu").write_text("#!/bin/sh\necho Version: 4.1.1\n")
    rig.path("criu").chmod(0o755)
    job = rig.python("server", rig.path("socket"), ready=2)
    rig.save(job, "--criu", rig.path("criu"), code=3).says("TCP or UDP", "CRIU 4.2")


def take_pid(rig, pid):
    for _ in range(20):
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
        squatter = subprocess.Popen(["sleep", "600"])
        rig.callback(squatter.wait)
        rig.callback(squatter.kill)
        if squatter.pid == pid:
            return squatter
    return pytest.skip("cannot choose a PID")


def test_taken_pids_give_a_namespace_from_which_the_job_can_be_saved_again(rig):
    job = rig.job(children=2)
    rig.stop(job)
    job.pids, taken = [], job.pids
    squatter = take_pid(rig, taken[1])
    for _ in range(2):
        copy = rig.restore_copy(job, processes=3)
        assert namespace_of(copy.pid, "pid") != namespace_of("self", "pid")
        assert namespace_of(copy.pid, "net") == namespace_of("self", "net")
        rig.ckpt("suspend", "--pid", copy.pid, "--to", rig.path("state"))
        rig.ckpt("resume", "--pid", copy.pid)
        copy.check()
        assert {int(row[0]) for row in copy.lines("check")} == set(taken)
        rig.stop(copy, "--force")
    assert squatter.poll() is None
    squatter.kill()
    squatter.wait()
    rig.assert_tidy()
    assert set(rig.restore_copy(job, processes=3).pids) == set(taken)


def test_two_clones_run_beside_the_original(rig):
    job = rig.job()
    rig.save(job)
    copies = [job, rig.restore_copy(job, "--clone"), rig.restore_copy(job, "--clone")]
    assert len({namespace_of(copy.pid, "net") for copy in copies}) == 3
    for copy in copies:
        copy.check()
    for copy in copies[1:]:
        copy.end()
    rig.assert_unharmed(job)


def test_netns_joins_a_network_and_the_job_is_saved_from_there(rig):
    job = rig.job()
    rig.save(job)
    rig.restore("--netns", job.log, code=3).says("not a network namespace")
    holder = rig.start(["unshare", "--net", *rig.sample_command(gpu=0)])
    network = f"/proc/{holder.pid}/ns/net"
    rig.restore("--netns", network, code=3).says("loopback")
    subprocess.run(["nsenter", f"--net={network}", "ip", "link", "set", "lo", "up"], check=True)
    copy = rig.restore_copy(job, "--netns", network)
    assert namespace_of(copy.pid, "net") == namespace_of(holder.pid, "net")
    rig.save(copy, "--force")
    copy.check()


@pytest.mark.parametrize("clone", [False, True])
def test_a_supervisor_hears_ready_after_the_canary_and_gets_the_jobs_status(rig, clone):
    job = rig.job()
    rig.stop(job)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        supervisor.bind(str(rig.spool / "notify"))
        supervisor.settimeout(30)
        waiting = rig.spawn(
            *("restore", "--from", rig.path(), "--wait", "--pidfile", rig.path("pid")),
            *("--after", f"{CKPT} status --pid $CKPT_PID >{rig.path('canary')}"),
            *["--clone"] * clone,
            env={"NOTIFY_SOCKET": rig.spool / "notify"},
        )
        rig.callback(waiting.terminate)
        assert supervisor.recv(100) == b"READY=1\n"
    pid = int(rig.path("pid").read_text())
    assert f"Job {pid} is running" in rig.path("canary").read_text()
    waiting.send_signal(signal.SIGTERM)
    assert waiting.wait(20) == 128 + signal.SIGTERM
    assert process_state(pid) == ""


def test_a_restored_job_joins_the_callers_cgroup(rig):
    caller = rig.limit_memory(1 << 30)
    job = rig.job()
    rig.stop(job)
    rig.restore(prefix=caller)
    assert "ckpt-test-" in Path(f"/proc/{job.pid}/cgroup").read_text()


def test_hooks_get_the_pid_and_phase_and_a_failing_before_touches_nothing(rig):
    job = rig.job()
    hook = (
        f"echo $CKPT_COMMAND $CKPT_PHASE $CKPT_PID $CKPT_EXIT_CODE >>{rig.path('hooks')}; echo hi"
    )
    rig.save(job, "--before", "exit 9", "--after", hook, code=3).says("--before", "status 9")
    assert "Lock" not in rig.driver_calls()
    rig.save(job, "--before", hook, "--after", hook, to=job.log, code=3)
    rig.stop(job, "--before", hook)
    assert rig.restore("--after", f"{hook}; exit 4")["after_status"] == 4
    assert rig.path("hooks").read_text().splitlines() == [
        f"save before {job.pid}",
        f"save after {job.pid} 3",
        f"save before {job.pid}",
        f"restore after {job.pid} 0",
    ]
    job.check()


CONTAINER = ["unshare", "--pid", "--mount", "--net", "--fork", "--mount-proc", "--kill-child"]


@pytest.mark.parametrize("to_disk", [False, True])
def test_a_job_in_a_container_is_suspended_from_the_host_but_not_saved(rig, to_disk):
    outer = rig.start([*CONTAINER, *rig.sample_command()], ready=0)
    wait_until(lambda: outer.lines("ready"), "the job")
    job = rig.adopt(descendants(outer.pid)[1], outer.log)
    rig.save(job, code=3).says("container", "nsenter")
    suspended = rig.ckpt("suspend", "--pid", job.pid, *["--to", rig.path()] * to_disk)
    assert suspended["engine"] == "stream"
    rig.ckpt("resume", "--pid", job.pid)
    job.check()


def test_inside_a_container_a_job_whose_session_began_outside_is_saved(rig):
    script = f"""
        ip link set lo up
        "$@" >{rig.path("log")} 2>&1 </dev/null & job=$!
        until grep -q beat {rig.path("log")}; do sleep 0.05; done
        {CKPT} check --pid 1 2>&1 | grep -q "first process" || exit 10
        {CKPT} save --pid $job --to {rig.path()} --stop || exit 11
        wait; {CKPT} restore --from {rig.path()} && kill -USR1 $job || exit 12
        until grep -q check {rig.path("log")}; do sleep 0.05; done
    """
    command = [*CONTAINER, "sh", "-c", script, "-", *map(str, rig.sample_command(children=1))]
    env = rig.env | {"CKPT_STATE_DIR": str(rig.path("state"))}
    subprocess.run(command, env=env, check=True, timeout=60)
    assert "check passed" in rig.path("log").read_text()


def test_the_documented_capabilities_are_enough_and_a_missing_one_is_named(rig):
    dockers = "chown dac_override fowner fsetid kill setgid setuid setpcap net_bind_service net_raw"
    dockers += " sys_chroot mknod audit_write setfcap"

    def with_only(added):
        return ["setpriv", "--bounding-set=-all,+" + ",+".join(f"{dockers} {added}".split())]

    enough = with_only("sys_admin sys_ptrace net_admin sys_time")
    job = rig.start([*enough, *rig.sample_command()])
    rig.stop(job, prefix=enough)
    rig.restore(prefix=with_only("sys_admin sys_ptrace net_admin"), code=3).says("SYS_TIME")
    rig.restore(prefix=enough)
    job.check()


def gpus_in_use(rig):
    return sorted(int(file.name.split("-")[2]) for file in rig.gpu.glob("dev/*-vram-*"))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("controls", "flags", "env", "expected"),
    [
        ({}, [], {}, [0, 2]),
        ({"first-uuid": 50}, [], {}, [0, 1]),
        ({"first-uuid": 50, "count": 6, "occupied": 1 << 40}, [], {}, [1, 2]),
        ({"occupied-2": 1 << 40}, [], {}, [0, 1]),
        ({}, ["--gpu", "3,GPU-00000000-0000-0000-0000-000000000002"], {}, [1, 3]),
        ({}, [], {"CUDA_VISIBLE_DEVICES": "2,3"}, [2, 3]),
    ],
)
def test_a_job_moves_to_other_gpus_with_a_complete_map(rig, controls, flags, env, expected):
    rig.set("count", 4)
    job = rig.python("on_gpus", 0, 2, ready=2)
    rig.stop(job)
    for control, value in controls.items():
        rig.set(control, value)
    rig.restore(*flags, env=env)
    assert gpus_in_use(rig) == expected
    rig.save(job, "--force")
    assert gpus_in_use(rig) == expected
    job.check()


@pytest.mark.simulated
def test_an_impossible_map_is_refused_and_resume_moves_only_when_told(rig):
    rig.set("count", 3)
    job = rig.python("on_gpus", 1)
    rig.save(job)
    rig.ckpt("suspend", "--pid", job.pid)
    rig.set("occupied-1", 1 << 40)
    rig.ckpt("resume", "--pid", job.pid, code=3).says("GPU memory free")
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "7", code=3).says("--gpu 7")
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "0,2", code=3).says("uses 1")
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "2")
    assert gpus_in_use(rig) == [2]
    job.check()
    job.end()
    rig.set("count", 1)
    rig.restore(code=3).says("each of the 3 GPUs")


def test_a_job_that_leads_a_group_in_its_shells_session_survives(rig):
    shell = rig.start(["bash", "-c", 'set -m; "$@" & wait', "-", *rig.sample_command()])
    job = rig.adopt(shell.pids[1], shell.log)
    assert (os.getpgid(job.pid), os.getsid(job.pid)) == (job.pid, shell.pid)
    for _ in range(3):
        rig.stop(job, "--force")
        rig.restore()
        job.check()


def test_an_outer_unix_connection_is_hung_up(rig):
    job = rig.python("server", rig.path("socket"), ready=2)
    for stop in (True, False):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(rig.path("socket")))
            assert ask(client, b"one") == (b"unread" if stop else b"ONE")
            if stop:
                rig.stop(job)
                rig.restore()
                wait_until(lambda: job.lines("closed"), "the connection's end")


def test_an_address_that_the_host_lacks_is_named_and_a_clone_gets_it(rig):
    here, there = rig.enter_context(two_nodes("1gbit"))
    job = rig.python("server", rig.path("socket"), here.address, ready=2, prefix=here.prefix)
    rig.stop(job)
    rig.restore(prefix=there.prefix, code=3).says(here.address, "not an address of this host")
    rig.restore_copy(job, "--clone", prefix=there.prefix).check()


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
    script = f'"$@" >{rig.path("results")} & exec "$@"'
    job = rig.start(["sh", "-c", script, "-", *rig.sample_command(gpu=0)])
    wait_until(lambda: "beat" in rig.path("results").read_text(), "the child")
    rig.stop(job)
    size = rig.path("results").stat().st_size
    rig.restore_copy(job, processes=1).check()
    wait_until(lambda: rig.path("results").stat().st_size > size, "more results", 5)


def test_a_pid_that_still_names_a_session_counts_as_taken(rig):
    script = f'(sleep 600 & echo $! >{rig.path("helper")}); exec "$@"'
    job = rig.start(["sh", "-c", script, "-", *rig.sample_command(gpu=0)])
    rig.adopt(int(rig.path("helper").read_text()), job.log)
    rig.stop(job)
    rig.restore_copy(job).check()


def test_a_signal_during_the_canary_reaches_the_job(rig):
    rig.stop(rig.job(gpu=0))
    canary = f"touch {rig.path('canary')}; sleep 60"
    waiting = rig.spawn("restore", "--from", rig.path(), "--wait", "--after", canary)
    wait_until(rig.path("canary").exists, "the canary")
    waiting.terminate()
    assert waiting.wait(20) == 128 + signal.SIGTERM
