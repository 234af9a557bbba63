"""A job listens again, and keeps the connections inside it."""

import contextlib
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from harness import PATIENCE, wait_until
from network import two_nodes
from rig import KERNEL


def ask(client, line):
    client.settimeout(PATIENCE)
    client.sendall(line + b"\n")
    return client.makefile("rb").readline().strip()


def test_a_server_accepts_again_keeps_inner_connections_and_loses_outer_ones(rig):
    job = rig.python("server", rig.path("socket"), ready=2)
    address = ("127.0.0.1", int(job.lines("port")[0][2]))
    with socket.create_connection(address) as client:
        assert ask(client, b"one") == b"unread"
        rig.save(job)
        assert ask(client, b"two") == b"ONE"
        assert rig.stop(job, "--force")["warnings"][0]["id"] == "outer-connections"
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


def test_a_closed_connection_that_is_still_sending_counts_as_use(rig):
    job = rig.python("server", rig.path("socket"), ready=2)
    rig.stop(job)
    address = ("127.0.0.1", int(job.lines("port")[0][2]))
    with socket.socket() as listener, socket.socket() as client:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
        client.connect(address)
        with listener.accept()[0] as sender, contextlib.suppress(BlockingIOError):
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            while sender.send(bytes(1 << 20), socket.MSG_DONTWAIT):
                pass
        listener.close()
        rig.restore(code=3).says(f"port {address[1]}", "in use")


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
    if KERNEL < (6, 16):
        pytest.skip("any CRIU can, on this kernel")
    rig.path("criu").write_text("#!/bin/sh\necho Version: 4.1.1\n")
    rig.path("criu").chmod(0o755)
    job = rig.python("server", rig.path("socket"), ready=2)
    rig.save(job, "--criu", rig.path("criu"), code=3).says("TCP or UDP", "CRIU 4.2")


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


@pytest.mark.parametrize("sender", ["parent", "child"])
def test_a_descriptor_on_its_way_to_another_process_arrives(rig, sender):
    job = rig.python("passing_descriptors", sender, ready=2)
    rig.stop(job)
    rig.restore()
    job.check()


def test_descriptors_on_their_way_in_both_directions_fail_the_save(rig):
    job = rig.python("passing_descriptors", "parent", "child", ready=2)
    rig.save(job, "--stop", code=1).says("passing each other descriptors")
    job.check()
    rig.save(job)


@pytest.mark.parametrize("what", ["same-end", "other-end"])
def test_a_descriptor_on_its_way_that_another_process_holds_fails_the_save(rig, what):
    job = rig.python("passing_what_the_parent_holds", what, ready=2)
    rig.save(job, "--stop", code=1).says("shares with another")
    job.check()
    rig.save(job)


@pytest.mark.parametrize("way", ["stop", "plain", "server", "migrate"])
def test_a_dump_that_misses_part_of_an_inner_connection_is_made_again(rig, way):
    # The first dump loses the connection's bytes, as it does if the kernel moves them meanwhile.
    spoiled = rig.path("spoiled")
    spoil = f'[ "$1" = dump ] && mkdir {spoiled} && set -- "${{@/--tcp-established/--tcp-close}}"'
    path = Path(rig.enter_context(tempfile.TemporaryDirectory()), "socket")
    job = rig.python("server", path, ready=2)
    flags = [*rig.wrap_criu(spoil), "--verbose"]
    if way == "migrate":
        job.note_tree()
        target = ["--to", rig.serve("--allow-restore").url(), "--clone"]
        outcome = rig.ckpt("migrate", "--pid", job.pid, *target, *flags)
        job = rig.adopt(outcome["pid"], job.log)
    else:
        place = rig.serve().url("snap") if way == "server" else rig.path()
        outcome = (rig.stop if way == "stop" else rig.save)(job, *flags, to=place)
        job.end()
        rig.ckpt("verify", place)
        rig.restore(source=place)
    assert "changed while it was being saved" in outcome.stderr
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(f"/proc/{job.pid}/root{path}")
        assert ask(client, b"one") == b"unread"
