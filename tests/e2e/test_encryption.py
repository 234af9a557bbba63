"""--encrypt-key. tests/core/encryption has the forgeries."""

from pathlib import Path

import pytest

from harness import descendants, wait_until
from rig import biggest_pack, flip, kill_at_once

SECRET = "the-quick-brown-secret"


@pytest.fixture
def key(rig):
    """The options that name it. Until a test drops it, CKPT_ENCRYPT_KEY does too."""
    for name in ("data-key", "other-key"):
        rig.ckpt("keygen", rig.path(name))
    rig.env["CKPT_ENCRYPT_KEY"] = rig.path("data-key")
    return ["--encrypt-key", rig.path("data-key")]


NO_KEY = {"CKPT_ENCRYPT_KEY": ""}


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("kind", ["directory", "server", "bucket"])
def test_nothing_of_the_job_is_stored_in_the_clear(rig, request, kind, tracked, key):
    store, place = rig.path("store"), lambda name: rig.path("store") / name
    if kind == "server":
        place = rig.serve(directory=store, env=NO_KEY).url
    if kind == "bucket":
        bucket = request.getfixturevalue("bucket")
        store, place = bucket.minio.directory / bucket.name, bucket.url
    rig.path(SECRET).write_text(SECRET)
    job = rig.job(tracked)
    flags = ["--compress", "never", "--files", rig.path(SECRET), "--label", f"{SECRET}=1"]
    first = rig.save(job, *flags, to=place("first"))
    second = rig.stop(job, *flags, "--parent", place("first"), to=place("second"))
    assert second["reused_bytes"] > 0.7 * first["stored_bytes"]
    for path in filter(Path.is_file, store.rglob("*")):
        content = path.read_bytes()
        assert not any(word.encode() in content for word in (SECRET, "sample_job", "pages-1")), path

    for env, count in (({}, 2), (NO_KEY, 0)):
        listed = rig.ckpt("list", place(""), "--label", f"{SECRET}=1", env=env)["snapshots"]
        assert len(listed) == count
    rig.ckpt("delete", place("first"), env=NO_KEY)
    assert rig.restore(source=place("second"), env=NO_KEY, code=3).ids == ["key-needed"]
    wrong = ["--encrypt-key", rig.path("other-key")]
    assert rig.restore(*wrong, source=place("second"), code=3).ids == ["wrong-key"]
    rig.ckpt("verify", place("second"))
    rig.restore(*key, source=place("second"), env=NO_KEY)
    job.check()


def test_a_stream_is_encrypted_too(rig, key):
    job = rig.job()
    with rig.path("stream").open("wb") as stream:
        assert rig.spawn("save", "--pid", job.pid, "--to", "-", stdout=stream).wait(60) == 0
    assert b"sample_job" not in rig.path("stream").read_bytes()
    job.end()
    with rig.path("stream").open("rb") as stream:
        rig.ckpt("copy", "-", rig.path(), stdin=stream)
    assert rig.ckpt("inspect", rig.path())["encrypted"]
    with rig.path("stream").open("rb") as stream:
        rig.restore(source="-", stdin=stream)
    rig.assert_unharmed(job)


def test_a_plain_snapshot_is_refused_unless_allowed(rig, key):
    job = rig.job()
    rig.stop(job, env=NO_KEY)
    assert rig.restore(code=3).ids == ["not-encrypted"]
    assert rig.ckpt("copy", rig.path(), rig.path("copy"), code=3).ids == ["not-encrypted"]
    rig.ckpt("copy", rig.path(), rig.path("copy"), "--allow", "not-encrypted")
    rig.restore(source=rig.path("copy"))
    # No pack of a plain parent stays in its child.
    assert rig.save(job, "--parent", rig.path(), to=rig.path("child"))["shared_bytes"] == 0
    rig.assert_unharmed(job)


def test_no_pack_of_a_plain_parent_is_copied_within_a_bucket(rig, bucket, key):
    job = rig.job()
    rig.save(job, to=bucket.url("plain"), env=NO_KEY)
    rig.save(job, "--parent", bucket.url("plain"), to=bucket.url("child"))
    assert not any("shared" in path for _, path, _ in bucket.proxy.seen)


def test_damage_anywhere_is_found(rig, key):
    rig.stop(rig.job())
    pack = biggest_pack(rig.path())
    size = pack.stat().st_size
    for offset in (5, 45, 100, size // 3, size // 2, size - 1):
        flip(pack, offset)
        rig.restore(code=4)
        flip(pack, offset)


def test_a_key_can_come_from_a_pipe_but_not_as_an_argument(rig, key):
    text = key[1].read_text()
    refused = rig.ckpt("status", "--encrypt-key", text.strip(), code=3)
    assert text.strip() not in refused.stderr + str(refused)
    through_a_pipe = ["bash", "-c", f'exec "$@" --encrypt-key <(cat {key[1]})', "-"]
    rig.save(rig.job(), prefix=through_a_pipe, env=NO_KEY)
    rig.ckpt("verify", rig.path())


@pytest.mark.parametrize("tracked", [False, True])
def test_suspend_and_migrate_take_the_key(rig, key, tracked):
    job = rig.job(tracked)
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    assert rig.ckpt("resume", "--pid", job.pid, env=NO_KEY, code=None).ids == ["key-needed"]
    rig.ckpt("resume", "--pid", job.pid)
    move = ["migrate", "--pid", job.pid, "--clone", "--precopy", "--to"]
    rig.ckpt(*move, rig.serve("--allow-restore", env=NO_KEY).url(), code=1).says("--encrypt-key")
    job.check()
    moved = rig.ckpt(*move, rig.serve("--allow-restore", *key, env=NO_KEY).url())
    assert rig.adopt(moved["pid"], job.log).alive()


@pytest.mark.simulated
@pytest.mark.parametrize("verb", ["stop", "spool on disk", "suspend"])
def test_a_killed_command_is_recovered_with_the_key_and_unharmed_without(rig, key, verb):
    job = rig.job(gpu="200M")
    rig.set("copy-delay-us", 20_000)
    flags = {
        "stop": ["save", "--stop"],
        "spool on disk": ["save", "--spool", rig.root],
        "suspend": ["suspend"],
    }[verb]
    to = rig.serve().url("snap") if verb == "spool on disk" else rig.path()
    command = rig.spawn(*flags, "--pid", job.pid, "--to", to)

    def has_written():
        return any(pack.open("rb").read(4) == b"CKR1" for pack in rig.root.rglob("*.pack"))

    wait_until(has_written, "some records")
    kill_at_once(descendants(command.pid)[:2])
    command.wait()
    rig.set("copy-delay-us", 0)
    for env in (NO_KEY, {"CKPT_ENCRYPT_KEY": rig.path("other-key")}):
        rig.ckpt("recover", "--pid", job.pid, env=env, code=None).says("--encrypt-key")
    rig.ckpt("recover", "--pid", job.pid)
    job.check()
