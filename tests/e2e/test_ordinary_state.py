"""Promise: waits, sockets and input come back as they were, and what cannot is refused in time."""

import os
import re
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import process_state, script, wait_until
from holding_jobs import ADDRESS, ADDRESS6, WAIT_SECONDS
from network import two_nodes
from rig import CKPT


def holding(rig, *kinds, prefix=(), **popen):
    rig.path("work").mkdir(exist_ok=True)
    return rig.start([*prefix, *script("holding_jobs", *kinds)], cwd=rig.path("work"), **popen)


def leave(rig, name, text):
    """A file in the job's directory."""
    rig.path("work").mkdir(exist_ok=True)
    (rig.path("work") / name).write_text(str(text))


def seconds_asked_for(thread):
    """By the call that the thread waits in; None unless its timeout counts from its start."""
    wait_until(lambda: process_state(thread) == "S", "the thread to wait")
    call, *arguments = (int(w, 0) for w in Path(f"/proc/{thread}/syscall").read_text().split())
    if at := {7: 2, 232: 3}.get(call):
        return arguments[at] / 1000 if arguments[at] < 1 << 31 else None
    if not (at := {230: 2, 128: 2, 202: 3 * (arguments[1] == 0)}.get(call)):
        return None
    with open(f"/proc/{thread}/mem", "rb") as memory:
        seconds, nanoseconds = struct.unpack("2q", os.pread(memory.fileno(), 16, arguments[at]))
    return seconds + nanoseconds / 1e9


def test_waits_go_on_with_the_time_that_they_had_left(rig):
    start = time.monotonic()
    job = holding(rig, "waits")
    threads = {name: int(thread) for _, _, thread, name in job.lines("waits")}
    timed = ["sleep", "usleep", "nanosleep", "poll", "epoll_wait", "futex", "sigtimedwait"]
    left = dict.fromkeys(timed, WAIT_SECONDS)
    for step in (lambda: rig.save(job), lambda: (rig.stop(job, "--force"), rig.restore())):
        for thread in threads.values():
            seconds_asked_for(thread)
        time.sleep(0.5)
        step()
        job.check()
        for name in timed:
            before, left[name] = left[name], seconds_asked_for(threads[name])
            assert WAIT_SECONDS - (time.monotonic() - start) <= left[name] < before - 0.1, name


def test_a_wait_outlasts_a_stop_and_a_save_but_not_a_signal_within_the_pause(rig):
    job = holding(rig, "main_thread_waits")
    seconds_asked_for(job.pid)
    os.kill(job.pid, signal.SIGSTOP)
    wait_until(lambda: process_state(job.pid) == "T", "the job to stop")
    os.kill(job.pid, signal.SIGCONT)
    seconds_asked_for(job.pid)
    rig.save(job)
    assert seconds_asked_for(job.pid) < WAIT_SECONDS
    assert not job.lines("woken")

    hook = rig.path("hook")
    hook.write_text(f"#!/bin/sh\n[ $CRTOOLS_SCRIPT_ACTION != post-dump ] || kill -USR2 {job.pid}\n")
    hook.chmod(0o755)
    rig.save(job, "--force", *rig.wrap_criu(f'set -- "$@" --action-script {hook}'))
    wait_until(lambda: job.lines("woken"), "the signal to end the wait")
    assert job.lines("woken")[0][2] == "EINTR"


def test_sockets_watches_and_areas_come_back_on_another_host(rig):
    here, there = rig.enter_context(two_nodes("1gbit"))
    here.run(f"ip address add {ADDRESS}/32 dev lo")
    here.run(f"ip address add {ADDRESS6}/128 dev lo nodad")
    outsider = rig.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    leave(rig, "outsider", outsider.pid)
    kinds = "socket_options multicast socket_files datagram_senders own_address spent_watch"
    kinds += " area_flags outsider watched_directory tcp_keys"
    job = holding(rig, *kinds.split(), prefix=here.prefix)
    assert rig.stop(job).ids == []
    outsider.communicate()
    inbox = rig.path("work/inbox")
    inbox.rmdir()
    rig.ckpt("check", "--from", rig.path(), code=3, prefix=there.prefix).says(str(inbox))
    inbox.mkdir()
    assert rig.restore(prefix=there.prefix).ids == []
    # Each must also come back from a job that was itself restored.
    assert rig.stop(job, "--force").ids == []
    assert rig.restore(prefix=there.prefix).ids == []
    job.check()


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_unread_input_comes_before_the_new_and_an_epoll_tells_of_both(rig, kind):
    theirs, ours = os.pipe() if kind == "pipe" else (end.detach() for end in socket.socketpair())
    os.write(ours, b"readunread,")
    job = holding(rig, "watched_input", stdin=theirs)
    os.close(theirs)
    assert rig.stop(job).ids == []
    os.close(ours)
    rig.restore()
    job.check()
    job.end()
    leave(rig, "more", "more")
    with rig.path("work/more").open() as more:
        pid_file = rig.path("pid")
        restore = rig.spawn(
            "restore", "--from", rig.path(), "--wait", "--pidfile", pid_file, stdin=more
        )
    wait_until(pid_file.exists, "the restore")
    job.check()
    os.kill(job.pid, signal.SIGKILL)
    restore.communicate()
    assert [row[2] for row in job.lines("input")] == ["unread,", "unread,more"]


def test_a_go_server_under_run_reads_the_limit_of_its_new_cgroup(rig):
    old = rig.limit_memory(1 << 30)
    leave(rig, "limit", rig.memory_limit)
    job = holding(rig, "go_server", prefix=[*old, CKPT, "run", "--"])
    rig.stop(job)
    rig.restore(prefix=rig.limit_memory(2 << 30))
    job.check()
    job.end()
    assert job.lines("limit")[0][2] == str(2 << 30)


def test_a_job_gets_the_listeners_of_its_activator(rig):
    path = str(rig.path("socket"))

    def listen(port=0):
        return [
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(path, family=socket.AF_UNIX),
        ]

    def connect():
        for listener in listeners:
            yield (client := rig.enter_context(socket.socket(listener.family)))
            client.connect(listener.getsockname())

    def is_served_by(**restore):
        clients = list(connect())
        rig.restore(**restore)
        job.check()
        job.end()
        return [client.recv(9) for client in clients] == [b"served"] * 2

    listeners = listen()
    numbers = [listener.fileno() for listener in listeners]
    leave(rig, "listeners", " ".join(map(str, numbers)))
    list(connect())
    job = holding(rig, "activated", pass_fds=numbers)
    rig.stop(job)
    assert is_served_by()

    # As after a reboot, the activator has new ones.
    port = listeners[0].getsockname()[1]
    for listener in listeners:
        listener.close()
    os.unlink(path)
    listeners = [rig.enter_context(listener) for listener in listen(port)]
    rig.restore(code=3).says(f"port {port}", path, "in use")
    assert is_served_by(pass_fds=[listener.fileno() for listener in listeners])


def test_rare_state_is_refused_by_check_and_save_alike(rig):
    job = holding(rig, "undumpables", "stray_session", "psutil_parent")
    outcome = rig.ckpt("check", "--pid", job.pid, code=3).says(
        "has ended before its others",
        "a uts namespace of its own",
        "descriptors of its own",
        "pid namespace for its future children",
        "--allow aio-requests",
        "no longer at short",
        "--allow socket-link",
        "corked",
        "may have TCP-MD5 keys",
        "multicast interface that it chose by number",
        "an empty message",
        "--allow peer-credentials",
        "come with credentials",
        "being broken",
        "has written or closed",
        "SIGTRAP",
        "none of its ancestors",
    )
    assert [warning["id"] for warning in outcome["warnings"]] == ["start-times"]
    assert rig.save(job, "--stop", code=3)["blockers"] == outcome["blockers"]
    job.check()


def test_an_empty_message_behind_others_is_refused_until_the_job_has_read_it(rig):
    job = holding(rig, "empty_message")
    assert (
        rig.save(job, "--stop", code=1).says("an empty message")["error"]["id"]
        == "unread-datagrams"
    )
    # The kernel does not show it a second time.
    rig.ckpt("check", "--pid", job.pid, code=3).says("an empty message")
    rig.save(job, "--stop", code=3).says("--allow unread-datagrams")
    job.check()
    assert rig.stop(job).ids == []


def test_a_client_that_comes_before_a_listener_has_its_keys_is_turned_away(rig):
    job = holding(rig, "tcp_keys")
    rig.stop(job)
    port, hook = job.lines("signed")[0][2], rig.path("hook")
    connect = f"echo >/dev/tcp/127.0.0.1/{port} && touch {rig.path('connected')}"
    hook.write_text(f"#!/bin/bash\n[ $CRTOOLS_SCRIPT_ACTION != pre-resume ] || {{ {connect}; }}\n")
    hook.chmod(0o755)
    rig.restore(*rig.wrap_criu(f'set -- "$@" --action-script {hook}'))
    assert rig.path("connected").exists()
    job.check()


def test_a_limit_is_not_lowered_in_silence(rig):
    def limited(files):
        return ["prlimit", f"--nofile={files}", "setpriv", "--bounding-set=-sys_resource"]

    job = holding(rig, "high_descriptor", prefix=limited("1800:4096"))
    rig.save(job, prefix=limited(1510), code=3).says("fd 1500", "ulimit -n 1536")
    rig.stop(job)
    rig.restore(prefix=limited(1510), code=3).says("fd 1500")
    assert rig.restore(prefix=limited(2048)).ids == ["limit-lowered"]
    limits = Path(f"/proc/{job.pid}/limits").read_text().splitlines()
    assert [line.split()[3:5] for line in limits if "open files" in line] == [["1800", "2048"]]
    job.check()


# Its check passes if no packet was sent in its network.
WITH_RAW_SOCKETS = """
import os, signal, socket, struct
assert os.system("ip link set lo up && echo 0 0 >/proc/sys/net/ipv4/ping_group_range") == 0
kinds = [(socket.SOCK_RAW, protocol) for protocol in (1, 17, 255)] + [(socket.SOCK_DGRAM, 1)]
plain, numbered = ([socket.socket(socket.AF_INET, *kind) for kind in kinds] for _ in range(2))
for one in plain + numbered:
    one.bind(("127.0.0.1", 0))
for one in numbered:
    one.setsockopt(socket.SOL_IP, socket.IP_MULTICAST_IF, struct.pack("8xi", 1))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(os.getpid(), "ready", *(one.fileno() for one in numbered), flush=True)
while signal.sigwait([signal.SIGUSR1]):
    (counts,) = (line.split()[1:] for line in open("/proc/net/dev") if "lo:" in line)
    print(os.getpid(), "check", "passed" if set(counts) == {"0"} else "FAILED", flush=True)
"""
# Runs a command as if each socket answered TCP_AO_INFO, since few kernels have that option.
AS_IF_WITH_TCP_AO = """
import ctypes, os, struct, sys
load, unless_equal, give = 0x20, 0x15, 0x06
steps = [(load, 0, 0), (unless_equal, 5, 55), (load, 0, 24), (unless_equal, 3, 6)]
steps += [(load, 0, 32), (unless_equal, 1, 40), (give, 0, 0x50000), (give, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HxBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def refused_options(rig, job, **options):
    """What `check` says of the job's socket options, which must be what `save` says."""
    checked = rig.ckpt("check", "--pid", job.pid, code=3, **options)["blockers"]
    assert rig.save(job, "--stop", code=3, **options)["blockers"] == checked
    job.check()
    return [blocker["message"] for blocker in checked if blocker["id"] == "socket-option"]


def test_a_numbered_multicast_interface_of_a_raw_or_a_ping_socket_is_refused(rig):
    job = rig.start(["unshare", "--net", sys.executable, "-c", WITH_RAW_SOCKETS])
    found = re.findall(r"chose by number \(fd (\d+)\)", " ".join(refused_options(rig, job)))
    assert sorted(found) == sorted(job.lines("ready")[0][2:])


def test_tcp_ao_keys_are_refused(rig):
    job = holding(rig, "socket_options")
    messages = refused_options(rig, job, prefix=[sys.executable, "-c", AS_IF_WITH_TCP_AO])
    # Its listener, and both ends of its connection.
    assert ["has TCP-AO keys" in message for message in messages] == [True] * 3
