"""Nothing that has stopped moving, and no lock that another process keeps, holds a job for long."""

import fcntl
import os
import signal
import socket
import threading

import pytest

from harness import wait_until
from rig import BRIEF, Outcome

# Far beyond the --peer-timeout of these tests. A save that waits it out succeeds, and fails them.
STALL_SECONDS = 24
IMPATIENT = ["--stop", "--peer-timeout", BRIEF]


@pytest.mark.parametrize("first", [".pack", ".index", "manifest.json"])
def test_a_stalled_bucket_is_given_up_once(rig, bucket, first):
    has_stalled, is_over = threading.Event(), threading.Event()
    rig.callback(is_over.set)

    def stall(exchange):
        if exchange.command == "PUT" and exchange.path.endswith(first):
            has_stalled.set()
        if not has_stalled.is_set() or not is_over.wait(STALL_SECONDS):
            exchange.relay()

    bucket.proxy.respond = stall
    job = rig.job(gpu="20M")
    assert rig.save(job, *IMPATIENT, to=bucket.url("snap"), code=1).ids[0] == "peer-unreachable"
    assert not any(method == "DELETE" for method, _, _ in bucket.proxy.seen)
    rig.assert_unharmed(job)


def test_a_server_that_is_stuck_on_its_disk_is_given_up(rig):
    stuck = {"FAULT_SLOW_US": STALL_SECONDS * 10**6, "FAULT_PATH": rig.root}
    server, job = rig.serve("--io", "sync", fault=stuck), rig.job(gpu=0, host="1M")
    assert rig.save(job, *IMPATIENT, to=server.url("snap"), code=1).ids[0] == "peer-unreachable"
    job.check()


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_reader_that_has_stopped_is_given_up(rig, kind):
    ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    for end in ends:
        rig.callback(os.close, end)
    job = rig.job()
    save = rig.spawn("save", "--pid", job.pid, "--to", "-", "--peer-timeout", "1s", stdout=ends[1])
    rig.callback(save.kill)
    assert "has stopped reading" in save.communicate(timeout=30)[1]
    assert save.returncode == 1
    rig.assert_unharmed(job)


def test_a_lock_on_the_metrics_costs_only_the_metrics(rig):
    job, metrics = rig.job(gpu=0), rig.path("ckpt.prom")
    fcntl.flock(rig.enter_context(rig.path("ckpt.prom.lock").open("w")), fcntl.LOCK_SH)
    save = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), "--metrics-file", metrics)
    assert "another process holds" in save.communicate(timeout=30)[1]
    assert save.returncode == 0 and not metrics.exists()
    rig.ckpt("verify", rig.path())


@pytest.mark.parametrize("option", ["--trace", "--stdout"])
def test_a_fifo_without_a_reader_is_refused(rig, option):
    rig.stop(rig.job(gpu=0))
    os.mkfifo(rig.path("fifo"))
    rig.callback(lambda: os.close(os.open(rig.path("fifo"), os.O_RDWR)))
    restore = rig.spawn("restore", "--from", rig.path(), option, rig.path("fifo"))
    rig.callback(restore.kill)
    assert "a FIFO that nothing reads" in restore.communicate(timeout=30)[1]
    assert restore.returncode == 3


@pytest.mark.parametrize("verb", ["save", "delete"])
def test_another_hosts_lock_keeps_a_snapshot_from_being_replaced(rig, verb):
    """NFS shows a host only the locks on regular files."""
    job = rig.job(gpu=0)
    first = rig.save(job)["id"]
    replace = ["save", "--pid", job.pid, "--force", "--to"]
    with (rig.path() / ".ckpt-lock").open("w") as lock, rig.path("errors").open("w") as errors:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        words = replace if verb == "save" else [verb]
        command = rig.spawn(*words, rig.path(), "--json", stderr=errors)
        rig.callback(command.send_signal, signal.SIGKILL)
        wait_until(lambda: "finish with" in rig.path("errors").read_text(), "it to wait", 20)
        assert rig.ckpt("inspect", rig.path())["id"] == first
    assert Outcome(command, *command.communicate(timeout=60)).code == 0
    assert list(rig.root.rglob(".ckpt-*")) == []
    assert rig.ckpt("verify", rig.path(), code=None).code == (0 if verb == "save" else 3)
