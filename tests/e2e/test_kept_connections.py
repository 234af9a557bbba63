"""With --keep-connections, a job's peers see a delay and no more."""

import json
import socket

import pytest

from harness import wait_until
from rig import flip, kill_at_once

KEEP = ("--keep-connections", "2m")
IN_OWN_NETWORK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def keepers(rig):
    return [json.loads(p.read_text())["keeper"]["pid"] for p in rig.state.glob("*.connections")]


def end_keepers(rig):
    kill_at_once(keepers(rig))


def warnings(outcome):
    return [warning["id"] for warning in outcome.get("warnings", [])]


def is_closed(client):
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.fixture
def conversation(rig):
    """A server that has an inner connection too, and a client whose next answer is ONE."""
    job = rig.python("server", rig.path("socket"), ready=2)
    with socket.create_connection(("127.0.0.1", int(job.lines("port")[0][2])), 20) as client:
        client.sendall(b"one\n")
        assert client.recv(99) == b"unread\n"
        yield job, client
    end_keepers(rig)


def test_a_conversation_goes_on_with_what_was_sent_meanwhile(rig, conversation):
    job, client = conversation
    for question, reply in [(b"two\n", b"ONE\n"), (b"three\n", b"TWO\n")]:
        assert warnings(rig.stop(job, "--force", *KEEP)) == []
        client.sendall(question)
        assert warnings(rig.restore()) == []
        assert client.recv(99) == reply
        job.check()
    rig.assert_tidy(job)

    # Nobody else has the socket now, and the snapshot is behind the conversation.
    job.end()
    assert is_closed(client)
    assert warnings(rig.restore()) == ["outer-connections"]
    job.check()


def test_a_listener_without_reuse_gets_its_port_and_a_finished_connection_its_bytes(rig):
    job = rig.holding("plain_server", rig.path("port"))
    rig.callback(end_keepers, rig)
    with socket.create_connection(("127.0.0.1", int(rig.path("port").read_text())), 20) as client:
        assert client.recv(99) == b"accepted"
        rig.stop(job, *KEEP)
        client.sendall(b"last words")
    rig.ckpt("check", "--from", rig.path())
    rig.restore()
    job.check()


def test_neither_a_clone_nor_a_failed_restore_uses_them_up(rig, conversation):
    job, client = conversation
    rig.stop(job, *KEEP)
    client.sendall(b"two\n")
    rig.restore_copy(job, "--clone").end()
    first = keepers(rig)

    pack = max(rig.path().iterdir(), key=lambda path: path.stat().st_size)
    intact = pack.read_bytes()
    flip(pack, len(intact) // 2)
    assert rig.restore(code=None).code != 0
    assert len(keepers(rig)) == 1
    assert keepers(rig) != first

    pack.write_bytes(intact)
    assert warnings(rig.restore()) == []
    assert client.recv(99) == b"ONE\n"


@pytest.mark.parametrize("lifetime", ["300ms", "2m"], ids=["expired", "killed"])
def test_without_its_keeper_the_job_comes_back_with_a_warning(rig, conversation, lifetime):
    job, client = conversation
    rig.stop(job, "--keep-connections", lifetime)
    if lifetime == "2m":
        end_keepers(rig)
    assert is_closed(client)
    assert warnings(rig.restore()) == ["outer-connections"]
    wait_until(lambda: job.lines("closed"), "the job to find it closed")
    job.check()
    rig.assert_tidy(job)


def test_it_is_refused_where_it_could_not_work(rig):
    job = rig.python("server", rig.path("socket"), ready=2, prefix=IN_OWN_NETWORK)
    assert "--stop" in rig.save(job, *KEEP, code=2).stderr
    assert "network-unusable" in rig.save(job, "--stop", *KEEP, code=3).ids
    job.check()
