"""Promise: what a job holds in the kernel comes back, or ckpt says so before it is too late."""

import ctypes
import os
import shutil
import signal
import socket
import time

import pytest

from harness import descendants, process_state, wait_until
from rig import BUILD, KERNEL

pytestmark = pytest.mark.job_size("small")


def ids(entries):
    return [entry.get("id") for entry in entries]


@pytest.mark.parametrize(
    "kind",
    [
        "full_connection",
        "finished_connection",
        "pipe_in_flight",
        "pty",
        "controlling_pty",
        "hung_up_terminal",
        "thread_file",
        "thread_settings",
        "thread_states",
        "child_without_cycle_counter",
        "no_new_privileges",
        "protection_keys",
        "future_locks 2",
        "future_locks 6",
        "child_without_descriptors",
        "periodic_timer",
        "counting_eventfd",
        "stopped_child",
        "foreign_null",
        "short_lived_children",
    ],
)
def test_it_comes_back(rig, kind):
    job = rig.holding(*kind.split())
    rig.save(job)
    assert rig.stop(job, "--force").get("warnings", []) == []
    assert rig.restore()["pid"] == job.pid
    job.check()


def test_thousands_of_socket_pairs_come_back(rig):
    job = rig.holding("many_descriptors", 2000)
    rig.stop(job)
    rig.restore()
    job.check()


def test_a_logger_is_connected_again_or_else_does_not_hold_up_the_restore(rig):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(str(rig.path("log")))
        job = rig.holding("logger", rig.path("log"))
        rig.stop(job)
        rig.restore()
        job.check()
        assert log.recv(99) == b"restored"
    job.end()
    rig.path("log").unlink()
    rig.restore()


def test_a_write_lease_is_not_broken(rig):
    job = rig.holding("lease", rig.path("leased"))
    rig.save(job)
    job.check()
    rig.stop(job, "--force")
    rig.restore()
    job.check()


@pytest.mark.parametrize(
    ("kind", "phrase"),
    [
        ("message_queue", "message queue"),
        ("system_v_memory", "System V shared memory"),
        ("unread_netlink", "netlink"),
        ("unknown_descriptor", "userfaultfd"),
    ],
)
def test_what_cannot_come_back_is_refused_by_check_and_save_alike(rig, kind, phrase):
    job = rig.holding(kind)
    blockers = rig.ckpt("check", "--pid", job.pid, code=3).says(phrase)["blockers"]
    assert rig.save(job, "--stop", "--allow", *ids(blockers), code=3)["blockers"] == blockers
    rig.assert_unharmed(job)


@pytest.mark.parametrize("name", ["queued-events", "semaphore-undo", "stray-helper"])
def test_a_difference_is_refused_until_it_is_allowed(rig, name):
    if name == "queued-events":
        rig.path("watched").mkdir()
        job = rig.holding("unread_event", rig.path("watched"))
    elif name == "semaphore-undo":
        libc = ctypes.CDLL(None)
        semaphores = libc.semget(0, 1, 0o600)
        rig.callback(libc.semctl, semaphores, 0, 0)
        job = rig.holding("semaphore_undo", semaphores)
    else:
        job = rig.holding("stray_helper")
        helper = rig.adopt(int(job.lines("helper")[0][2]), job.log)
    assert ids(rig.save(job, "--stop", code=3).says(f"--allow {name}")["blockers"]) == [name]
    job.check()
    assert ids(rig.stop(job, "--allow", name)["warnings"]) == [name]
    if name == "stray-helper":
        helper.end()
    rig.restore()
    job.check()


@pytest.mark.parametrize("keyring", [-1, -2], ids=["thread", "process"])
def test_keys_are_not_lost_unless_that_is_allowed(rig, keyring):
    job = rig.holding("own_key", keyring)
    rig.save(job, "--stop", code=1).says("--allow keyring")
    rig.assert_unharmed(job)
    assert ids(rig.stop(job, "--allow", "keyring")["warnings"]) == ["keyring"]


@pytest.mark.skipif(ctypes.CDLL(None).syscall(444, 0, 0, 1) < 0, reason="needs Landlock")
@pytest.mark.parametrize("which", ["process", "thread"])
def test_a_sandbox_is_not_lost_unless_that_is_allowed(rig, which):
    job = rig.holding("landlocked", which)
    rig.save(job, "--stop", code=1).says("--allow landlock")
    rig.assert_unharmed(job)
    assert ids(rig.stop(job, "--allow", "landlock")["warnings"]) == ["landlock"]
    rig.restore()
    job.check()


@pytest.mark.skipif(KERNEL < (6, 4), reason="older kernels do not show it")
def test_a_job_that_handles_its_own_system_calls_is_refused(rig):
    job = rig.holding("own_system_calls")
    rig.save(job, "--stop", code=1).says("PR_SET_SYSCALL_USER_DISPATCH")
    rig.assert_unharmed(job)


def test_a_save_causes_none_of_the_events_that_it_refuses(rig):
    rig.path("watched").mkdir()
    job = rig.holding("watched_reads", rig.path("watched/weights"))
    rig.stop(job)
    rig.restore()
    job.check()


@pytest.mark.parametrize("when", ["held", "released"])
def test_a_job_keeps_its_widest_registers(rig, when):
    """They are AMX's tiles where the CPU has them, and else AVX's."""
    job = rig.start([BUILD / "bin/register_job", when])
    for _ in range(2):
        rig.save(job, "--force")
        job.check()
        rig.stop(job, "--force")
        rig.restore()
        job.check()


def test_a_pipe_from_the_jobs_launcher_makes_no_helper_of_its_other_children(rig):
    ends = os.pipe()
    jobs = [rig.start(rig.sample_command(gpu=0), pass_fds=ends) for _ in range(2)]
    rig.save(jobs[0])
    for end in ends:
        os.close(end)


def test_a_loss_that_the_protocol_permits_is_a_warning(rig):
    job = rig.holding("unread_datagram")
    outcome = rig.stop(job)
    assert ids(outcome["warnings"]) == ["unread-datagrams"]
    assert "datagrams" in outcome.stderr
    rig.restore()
    job.check()


def test_a_connection_that_is_being_opened_is_not_lost_in_silence(rig):
    # A listener whose queue is full does not answer.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        rig.enter_context(socket.create_connection(server.getsockname()))
        job = rig.holding("connecting", server.getsockname()[1])
        assert ids(rig.stop(job)["warnings"]) == ["outer-connections"]
    rig.restore()
    job.check()


def test_a_file_that_was_replaced_is_compared_in_full(rig):
    weights, original = rig.path("weights"), rig.path("original")
    data = bytearray(os.urandom(40 << 20))
    original.write_bytes(data)
    shutil.copy2(original, weights)
    job = rig.holding("holding", weights, "read")
    rig.stop(job)

    data[20 << 20] ^= 1
    rig.path("other").write_bytes(data)
    shutil.copystat(original, rig.path("other"))
    rig.path("other").rename(weights)
    rig.ckpt("check", "--from", rig.path(), code=3).says(str(weights), "has changed")
    rig.restore(code=3).says(str(weights))
    assert ids(rig.restore("--allow", "file-changed")["warnings"]) == ["file-changed"]
    job.end()
    original.rename(weights)
    rig.restore()
    job.check()


def test_a_shared_mapping_that_has_moved_on_is_refused(rig):
    rig.path("counters").write_bytes(bytes(1 << 20))
    job = rig.holding("holding", rig.path("counters"), "mapped")
    rig.stop(job)
    times = rig.path("counters").stat()
    with rig.path("counters").open("r+b") as file:
        file.seek(1 << 19)
        file.write(b"later")
    os.utime(rig.path("counters"), ns=(times.st_atime_ns, times.st_mtime_ns))
    rig.restore(code=3).says("counters", "has changed")


def test_a_fifo_that_is_gone_is_found_by_check(rig):
    os.mkfifo(rig.path("fifo"))
    job = rig.holding("holding", rig.path("fifo"), "written")
    rig.stop(job)
    rig.path("fifo").unlink()
    rig.ckpt("check", "--from", rig.path(), code=3).says("fifo")


def broken_criu(rig, on_restore):
    """A CRIU that runs the shell command `on_restore` in place of a restore."""
    return rig.wrap_criu(f'case " $* " in *" restore "*) {on_restore};; esac')


def test_a_job_is_ended_only_if_its_trial_restore_works(rig):
    job = rig.job()
    rig.save(job, "--stop", *broken_criu(rig, "exit 1"), code=1).says("trial restore")
    assert not rig.path().exists()
    rig.assert_unharmed(job)
    rig.stop(job, "--no-trial", *broken_criu(rig, "exit 1"))


def test_a_restore_that_makes_no_progress_times_out(rig):
    job = rig.job()
    rig.stop(job)
    rig.restore("--timeout", "1s", *broken_criu(rig, "exec sleep 600"), code=1).says("timed out")
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.job_size("usual")
def test_of_two_restores_a_moment_apart_only_one_runs_the_job(rig):
    job = rig.job()
    rig.stop(job)
    for delay in (0, 0.005, 0.02, 0.05, 0.1):
        first = rig.spawn("restore", "--from", rig.path())
        time.sleep(delay)
        second = rig.spawn("restore", "--from", rig.path())
        pids = [pid for command in (first, second) for pid in command.communicate()[0].split()]
        copies = [rig.adopt(int(pid), job.log) for pid in pids]
        assert sorted([first.returncode, second.returncode]) == [0, 3]
        copies[0].end()


@pytest.mark.parametrize("kind", ["directory", "device"])
def test_a_pidfile_that_is_no_file_is_refused_in_time(rig, kind):
    job = rig.job()
    rig.stop(job)
    path = rig.path("pid")
    path.mkdir() if kind == "directory" else os.mknod(path, 0o20600, os.makedev(1, 7))
    before = path.stat()
    rig.restore("--pidfile", path, code=3).says(str(path))
    assert (path.stat().st_ino, job.alive()) == (before.st_ino, False)


def test_the_children_of_a_stopped_job_hold_no_pids_though_nobody_reaps_orphans(rig):
    job = rig.job(children=2)
    children = descendants(job.pid)[1:]
    rig.save(job, "--stop")
    assert [pid for pid in children if os.path.exists(f"/proc/{pid}")] == []


def test_a_job_with_short_lived_children_migrates(rig):
    server = rig.serve("--allow-restore")
    for _ in range(5):
        job = rig.holding("short_lived_children")
        moved = rig.adopt(
            rig.ckpt("migrate", "--pid", job.pid, "--to", server.url())["pid"], job.log
        )
        moved.check()
        moved.end()


def test_children_that_end_during_a_check_are_no_obstacle(rig):
    # Their log is from a mount that they do not see, so ckpt looks for it under their roots.
    workers = "while :; do for i in 1 2 3 4 5 6 7 8; do sleep 0.00$i & done; wait; done"
    job = rig.start(["unshare", "--mount", "sh", "-c", f"echo $$ ready; {workers}"])
    for _ in range(15):
        rig.ckpt("check", "--pid", job.pid, prefix=["nsenter", f"--mount=/proc/{job.pid}/ns/mnt"])


def test_a_job_that_was_stopped_comes_back_stopped(rig):
    job = rig.holding("periodic_timer")
    os.kill(job.pid, signal.SIGSTOP)
    wait_until(lambda: process_state(job.pid) == "T", "the job to stop")
    rig.stop(job)
    assert "stays so" in rig.restore().stderr
    os.kill(job.pid, signal.SIGCONT)
    job.check()


def test_a_stopped_child_keeps_its_stop_signal(rig):
    job = rig.holding("child_stopped_from_terminal")
    rig.stop(job)
    rig.restore()
    job.check()


def test_the_hosts_criu_configuration_is_left_out(rig):
    rig.path("criu.conf").write_text("no-such-option\n")
    job = rig.job()
    rig.stop(job, env={"CRIU_CONFIG_FILE": rig.path("criu.conf")})
    rig.restore(env={"CRIU_CONFIG_FILE": rig.path("criu.conf")})
    job.check()
