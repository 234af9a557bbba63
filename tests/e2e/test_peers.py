"""Snapshots on other nodes and in pipes."""

import contextlib
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time

import pytest

from harness import number_in, wait_until
from network import two_nodes
from rig import BRIEF, biggest_pack, flip
from wire import Wire

pytestmark = pytest.mark.job_size("small")


def stored(server):
    return sorted(set(os.listdir(server.directory)) - {".ckpt-serve"})


@pytest.fixture
def snapshot(rig):
    job = rig.job()
    rig.stop(job, "--compress", "always")
    return job


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
def test_a_job_is_saved_to_a_peer_and_restored_from_there(rig, host):
    if host == "[::1]" and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("needs IPv6")
    server = rig.serve(host=host)
    job = rig.job(children=2)
    url = server.url("snap é")
    rig.ckpt("check", "--pid", job.pid, "--to", url)
    assert rig.save(job, to=url)["sent_bytes"] > 10 << 20
    job.check()
    rig.save(job, to=url, code=3).says("already holds a snapshot")
    rig.stop(job, "--force", to=url + "/")
    assert rig.ckpt("inspect", url)["pid"] == job.pid
    rig.ckpt("verify", url)
    rig.ckpt("check", "--from", url)
    rig.restore(source=url)
    assert server.stop() == 0
    rig.assert_unharmed(job)
    verbs = [line.split()[3] for line in server.log.read_text().splitlines()[1:-1]]
    assert verbs == [
        "examine",
        "examine",
        "begin",
        "commit",
        *["examine"] * 2,
        "begin",
        "commit",
        *["open"] * 4,
    ]


@pytest.mark.job_size("usual")
def test_copy_goes_anywhere_and_never_recompresses(rig, snapshot):
    first, second = rig.serve(), rig.serve()
    rig.restore()
    rig.stop(snapshot, "--compress", "never", to=rig.path("raw"))
    for name in ("snap", "raw"):
        places = [rig.path(name), first.url(name), second.url(name), rig.path(f"{name} again")]
        shutil.rmtree(first.directory / "snap", ignore_errors=True)
        shutil.rmtree(second.directory / "snap", ignore_errors=True)
        sizes = [
            rig.ckpt("copy", *pair, "--compress", "always")["stored_bytes"]
            for pair in zip(places, places[1:], strict=False)
        ]
        original = rig.ckpt("inspect", places[0])
        assert len(set(sizes)) == 1
        assert 0.98 * original["stored_bytes"] < sizes[0] <= original["stored_bytes"]
        assert rig.ckpt("inspect", places[-1])["id"] == original["id"]
    rig.ckpt("copy", rig.path("raw"), rig.path("raw"), "--force")
    rig.ckpt("verify", rig.path("raw"))
    rig.restore(source=rig.path("snap again"))
    snapshot.check()


def test_a_damaged_snapshot_is_not_copied(rig, snapshot):
    server = rig.serve()
    pack = biggest_pack(rig.path())
    for offset in range(200, pack.stat().st_size, 1 << 18):
        flip(pack, offset)
    for destination in (server.url("snap"), rig.path("copy")):
        rig.ckpt("copy", rig.path(), destination, code=4).says(pack.name)
    assert stored(server) == []
    assert not rig.path("copy").exists()
    server.stop()
    rig.assert_tidy()


def test_a_snapshot_goes_through_pipes(rig):
    job = rig.job()
    refused = rig.save(job, "--stop", to="-", code=None)
    assert (refused.code, refused) == (2, {})
    assert "a pipe cannot confirm" in refused.stderr
    saving = rig.spawn("save", "--pid", job.pid, "--to", "-", "--json")
    rig.ckpt("copy", "-", rig.path(), stdin=saving.stdout)
    assert json.loads(saving.stderr.read())["ok"]
    job.check()
    job.end()
    stream = rig.path("stream")
    with stream.open("wb") as file:
        assert rig.spawn("copy", rig.path(), "-", stdout=file).wait() == 0
    for words in (["verify"], ["inspect"], ["restore", "--from"]):
        with stream.open("rb") as file:
            rig.ckpt(*words, "-", stdin=file)
    rig.assert_unharmed(job)

    whole = stream.read_bytes()
    middle = len(whole) // 2
    for bad in (b"", whole[:middle], whole[:-1], whole[:middle] + b"?!" + whole[middle + 2 :]):
        stream.write_bytes(bad)
        with stream.open("rb") as file:
            rig.ckpt("copy", "-", rig.path("copy"), stdin=file, code=4).says("standard input")
        assert not rig.path("copy").exists()


def test_a_reader_that_stalls_and_leaves_costs_the_job_nothing(rig):
    job = rig.job()
    saving = rig.spawn("save", "--pid", job.pid, "--to", "-", "--engine", "stream")
    wait_until(lambda: "Unlock" in rig.driver_calls(), "the job to run on")
    job.check()
    saving.stdout.close()
    assert saving.wait(30) == 1
    assert "Broken pipe" in saving.stderr.read()
    rig.assert_unharmed(job)


def test_only_the_key_opens_a_server(rig, snapshot):
    server, plain = rig.serve(), rig.serve("--insecure")
    rig.ckpt("keygen", rig.path("key"), code=3).says("exists")
    assert rig.path("key").stat().st_mode & 0o777 == 0o600
    rig.ckpt("keygen", rig.path("other"))
    copy = ["copy", rig.path(), server.url("snap")]
    rig.ckpt(*copy, "--key-file", rig.path("other"), code=3).says("another key")
    rig.ckpt(*copy, "--key-file", snapshot.log, code=3).says("not a key")
    rig.ckpt(*copy, "--insecure", code=3).says("demands a key")
    rig.ckpt(*copy, env={"CKPT_KEY_FILE": ""}, code=2).says("keygen")
    rig.ckpt("copy", rig.path(), plain.url("snap"), code=3).says("runs with --insecure")
    assert stored(server) == stored(plain) == []
    wait_until(lambda: server.log.read_text().count("turned away") == 2, "the server's log")

    rig.path("other").write_bytes(rig.path("key").read_bytes().upper().replace(b"\n", b"\r\n\r\n"))
    rig.ckpt(*copy, "--key-file", rig.path("other"))


def test_a_server_with_a_certificate_and_no_key_is_not_believed(rig, snapshot):
    files = ["-keyout", rig.path("tls.pem"), "-out", rig.path("tls.pem")]
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=ckpt"]
    subprocess.run([*make, *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(rig.path("tls.pem"))
    heard = []

    def pretend(listener):
        with listener.accept()[0] as client, contextlib.suppress(OSError):
            client.sendall(client.recv(8))
            heard.append(context.wrap_socket(client, server_side=True).recv(1))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pretend, args=[listener], daemon=True).start()
        url = f"tcp://127.0.0.1:{listener.getsockname()[1]}/snap"
        rig.ckpt("keygen", rig.path("key"))
        rig.ckpt("copy", rig.path(), url, "--key-file", rig.path("key"), code=3).says("another key")
    assert not any(heard)


@pytest.mark.parametrize("name", ["../out", "a/b", ".ckpt-serve", "..", "link", "a\nb", "x" * 300])
def test_a_name_cannot_leave_the_directory(rig, snapshot, name):
    server = rig.serve()
    (server.directory / "link").symlink_to(rig.path())
    rig.ckpt("copy", rig.path(), server.url(name), "--force", code=3).says("name")
    rig.ckpt("inspect", server.url(name), code=3).says("name")
    assert stored(server) == ["link"]


def test_strangers_neither_starve_a_client_nor_stay(rig, snapshot):
    server = rig.serve()
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        strangers = [stack.enter_context(socket.create_connection(address)) for _ in range(400)]
        strangers[-1].sendall(b"ckpt\x63\0\1\0")
        rig.ckpt("copy", rig.path(), server.url("snap"))
        for stranger in strangers:
            stranger.settimeout(20)
            while stranger.recv(100):
                pass
    assert "speaks protocol 99" in server.log.read_text()


@pytest.mark.job_size("usual")
def test_sixteen_clients_at_once(rig, snapshot):
    server = rig.serve()
    uploads = [rig.spawn("copy", rig.path(), server.url(f"copy-{n}")) for n in range(16)]
    assert [upload.wait(100) for upload in uploads] == [0] * 16
    checks = [rig.spawn("verify", server.url(f"copy-{n}")) for n in range(16)]
    assert [check.wait(100) for check in checks] == [0] * 16
    assert number_in(f"/proc/{server.process.pid}/status", "VmHWM") < 1 << 20


@pytest.mark.job_size("usual")
def test_an_absent_or_stalled_peer_costs_only_the_save(rig):
    server = rig.serve()
    job = rig.job()
    rig.set("busy")
    arguments = [
        "--to",
        server.url("snap"),
        "--stop",
        "--engine",
        "stream",
        "--peer-timeout",
        BRIEF,
    ]
    saving = rig.spawn("save", "--pid", job.pid, *arguments)
    wait_until(lambda: "Lock" in rig.driver_calls(), "the lock to be asked for")
    server.process.send_signal(signal.SIGSTOP)
    (rig.gpu / "busy").unlink()
    assert saving.wait(60) == 1
    assert "gone silent" in saving.stderr.read()
    server.process.send_signal(signal.SIGCONT)
    assert server.stop() == 0
    assert stored(server) == []
    rig.save(job, to=server.url("snap"), code=3).says("cannot reach", "refused")
    rig.assert_unharmed(job)


@pytest.mark.job_size("usual")
def test_a_full_disk_at_the_peer_is_undone(rig, mount):
    server = rig.serve(directory=mount("24M") / "store")
    job = rig.job()
    rig.save(job, "--stop", to=server.url("snap"), code=1).says("No space left", "tcp://")
    assert stored(server) == []
    server.stop()
    rig.assert_unharmed(job)


def test_a_save_is_acknowledged_only_once_it_is_durable(rig):
    job = rig.job()
    for number in range(2, 20):  # the first is for the new --dir
        fault = {"FAULT": "EIO", "FAULT_AT": f"fsync:{number}"}
        server = rig.serve(fault=fault)
        outcome = rig.save(job, "--stop", to=server.url("snap"), code=None)
        server.stop()
        if not rig.path("faults.log.fired").exists():
            break
        assert (outcome.code, stored(server)) == (1, [])
        job.check()
    # The claim, the pack, the index, the manifest, their directory and its parent.
    assert (number, outcome.code) == (8, 0)


@pytest.mark.parametrize("verb", ["put", "commit", "get", "open"])
@pytest.mark.parametrize("offset", [5, 40, -1])
def test_a_corrupted_byte_in_plain_text_is_sent_again(rig, snapshot, verb, offset):
    server = rig.serve("--insecure")
    corrupted = []

    def corrupt(seen, is_reply, frame):
        if seen == verb and is_reply == (verb in ("get", "open")) and not corrupted:
            corrupted.append(seen)
            frame[offset] ^= 4

    with contextlib.closing(Wire(server.port, corrupt)) as wire:
        rig.ckpt("copy", rig.path(), f"{wire.url}/snap", "--insecure")
        rig.ckpt("verify", f"{wire.url}/snap", "--insecure")
    assert corrupted


def test_a_link_that_goes_down_resumes_from_what_was_acknowledged(rig):
    here, there = rig.enter_context(two_nodes("200mbit"))
    server = rig.serve(host=there.address, prefix=there.prefix)
    job = rig.start([*here.prefix, *rig.sample_command(gpu="100M")])
    arguments = ["--to", server.url("snap"), "--stop", "--json", "--peer-timeout", "20s"]
    saving = rig.spawn("save", "--pid", job.pid, *arguments, prefix=here.prefix)
    wait_until(lambda: there.bytes_received() > 40 << 20, "half of the snapshot")
    here.run("ip link set link0 down")
    there.run("ss --kill --tcp --no-header state established")
    time.sleep(1)
    here.run("ip link set link0 up")
    output, errors = saving.communicate(timeout=60)
    assert saving.returncode == 0, errors
    assert there.bytes_received() < json.loads(output)["stored_bytes"] + (20 << 20)
    job.reap()
    rig.restore(source=server.url("snap"), prefix=here.prefix)
    job.check()
