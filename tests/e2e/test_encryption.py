"""--encrypt-key. tests/core/encryption has the forgeries."""

import json
import shutil
import struct
from pathlib import Path

import pytest

from checksums import hash_of, manifest_text
from harness import descendants, wait_until
from rig import biggest_pack, files_in, flip, kill_at_once

pytestmark = pytest.mark.job_size("small")

SECRET = "the-quick-brown-secret"


@pytest.fixture
def key(rig):
    """The options that name it. Until a test drops it, CKPT_ENCRYPT_KEY does too."""
    for name in ("data-key", "other-key"):
        rig.ckpt("keygen", rig.path(name))
    rig.env["CKPT_ENCRYPT_KEY"] = rig.path("data-key")
    return ["--encrypt-key", rig.path("data-key")]


NO_KEY = {"prefix": ["env", "--unset=CKPT_ENCRYPT_KEY"]}


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("kind", ["directory", "server", "bucket"])
@pytest.mark.job_size("usual")
def test_nothing_of_the_job_is_stored_in_the_clear(rig, request, kind, tracked, key):
    store, place = rig.path("store"), lambda name: rig.path("store") / name
    if kind == "server":
        place = rig.serve(directory=store, **NO_KEY).url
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

    for how, count in (({}, 2), (NO_KEY, 0)):
        listed = rig.ckpt("list", place(""), "--label", f"{SECRET}=1", **how)["snapshots"]
        assert len(listed) == count
    rig.ckpt("delete", place("first"), **NO_KEY)
    assert rig.restore(source=place("second"), code=3, **NO_KEY).ids == ["key-needed"]
    wrong = ["--encrypt-key", rig.path("other-key")]
    assert rig.restore(*wrong, source=place("second"), code=3).ids == ["wrong-key"]
    rig.ckpt("verify", place("second"))
    rig.restore(*key, source=place("second"), **NO_KEY)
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
    rig.stop(job, **NO_KEY)
    assert rig.restore(code=3).ids == ["not-encrypted"]
    assert rig.ckpt("copy", rig.path(), rig.path("copy"), code=3).ids == ["not-encrypted"]
    rig.ckpt("copy", rig.path(), rig.path("copy"), "--allow", "not-encrypted")
    rig.restore(source=rig.path("copy"))
    # No pack of a plain parent stays in its child.
    assert rig.save(job, "--parent", rig.path(), to=rig.path("child"))["shared_bytes"] == 0
    rig.assert_unharmed(job)


def test_no_pack_of_a_plain_parent_is_copied_within_a_bucket(rig, bucket, key):
    job = rig.job()
    rig.save(job, to=bucket.url("plain"), **NO_KEY)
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
    rig.save(rig.job(), prefix=[*NO_KEY["prefix"], *through_a_pipe])
    rig.ckpt("verify", rig.path())


@pytest.mark.parametrize("tracked", [False, True])
def test_suspend_and_migrate_take_the_key(rig, key, tracked):
    job = rig.job(tracked)
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    assert rig.ckpt("resume", "--pid", job.pid, code=None, **NO_KEY).ids == ["key-needed"]
    rig.ckpt("resume", "--pid", job.pid)
    move = ["migrate", "--pid", job.pid, "--clone", "--precopy", "--to"]
    rig.ckpt(*move, rig.serve("--allow-restore", **NO_KEY).url(), code=1).says("--encrypt-key")
    job.check()
    moved = rig.ckpt(*move, rig.serve("--allow-restore", *key, **NO_KEY).url())
    assert rig.adopt(moved["pid"], job.log).alive()


def encodings_in(files):
    return {start[4] for file in files if (start := file.open("rb").read(8))[:4] == b"CKR1"}


def kill_after_some_records(rig, *arguments):
    with rig.driver_held_in("Checkpoint"):
        command = rig.spawn(*arguments)
        wait_until(lambda: encodings_in(files_in(rig.root, "**/*.pack")), "some records")
        kill_at_once(descendants(command.pid)[:2])
    command.wait()


@pytest.mark.simulated
@pytest.mark.parametrize("verb", ["stop", "spool on disk", "suspend"])
def test_a_killed_command_is_recovered_with_the_key_and_unharmed_without(rig, key, verb):
    job = rig.job(gpu="200M")
    flags = {
        "stop": ["save", "--stop"],
        "spool on disk": ["save", "--spool", rig.root],
        "suspend": ["suspend"],
    }[verb]
    to = rig.serve().url("snap") if verb == "spool on disk" else rig.path()
    kill_after_some_records(rig, *flags, "--pid", job.pid, "--to", to)
    for how in (NO_KEY, {"env": {"CKPT_ENCRYPT_KEY": rig.path("other-key")}}):
        rig.ckpt("recover", "--pid", job.pid, code=None, **how).says("--encrypt-key")
    rig.ckpt("recover", "--pid", job.pid)
    job.check()


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_is_refused(rig, key, blank):
    job, env = rig.job(gpu=0), {"CKPT_ENCRYPT_KEY": blank}
    assert rig.save(job, env=env, code=3).ids == ["bad-key"]
    assert rig.save(job, "--encrypt-key", blank, code=None, **NO_KEY).code in (2, 3)
    assert not rig.path().exists()
    rig.stop(job, **NO_KEY)
    rig.restore(env=env, code=3).says("CKPT_ENCRYPT_KEY is set, but blank")
    rig.ckpt("verify", rig.path(), *key, "--allow", "not-encrypted", env=env)


def forged(pack):
    """With a bit of each record's ciphertext changed, and the checksums made right."""
    pack, at = bytearray(pack), 0
    while at < len(pack):
        (size,) = struct.unpack_from("<I", pack, at + 32)
        if size > 1 << 20:
            pack[at + 100] ^= 1
            struct.pack_into(
                "<I", pack, at + 36, hash_of(pack[at + 64 : at + 64 + size]).low % 2**32
            )
            struct.pack_into("<Q", pack, at + 56, hash_of(pack[at : at + 56]).low)
        at += (64 + size + 4095) // 4096 * 4096
    return bytes(pack)


def forge_in(bucket, folder):
    """The manifest gets the new ETags, and its checksum."""
    manifest = json.loads(bucket.get(f"{folder}/manifest.json"))
    for pack in manifest["packs"]:
        name = f"{folder}/{pack['name']}"
        bucket.put(name, forged(bucket.get(name)))
        pack["etag"] = bucket.client.head_object(Bucket=bucket.name, Key=name)["ETag"]
    bucket.put(f"{folder}/manifest.json", manifest_text(manifest))


@pytest.fixture(params=["directory", "server", "bucket"])
def place(request, rig, key):
    """Gives the location of a name in it. Unless it is a bucket, its files are in "store"."""
    if request.param == "server":
        return rig.serve(directory=rig.path("store"), **NO_KEY).url
    if request.param == "bucket":
        return request.getfixturevalue("bucket").url
    return lambda name: str(rig.path("store") / name)


def test_an_increment_takes_over_no_forged_record(rig, request, place):
    job = rig.job(gpu="20M")
    rig.save(job, to=place("first"))
    if place("").startswith("s3:"):
        forge_in(request.getfixturevalue("bucket"), "first")
    for pack in rig.path("store/first").glob("*.pack"):
        pack.write_bytes(forged(pack.read_bytes()))
    rig.ckpt("verify", place("first"), code=4).says(".pack")
    rig.stop(job, "--parent", place("first"), to=place("second"))
    rig.restore(source=place("second"))
    job.check()


def test_an_older_snapshot_does_not_pass_for_a_newer_one(rig, request, place):
    job = rig.job(gpu=0)
    old = rig.stop(job, to=place("old"))["id"]
    if place("").startswith("s3:"):
        bucket = request.getfixturevalue("bucket")
        for name in bucket.names():
            bucket.put(name.replace("old/", "new/"), bucket.get(name))
            bucket.put(f"tenant/{name}", bucket.get(name))
        assert rig.ckpt("verify", place("tenant/old"), code=3).ids == ["renamed"]
    else:
        shutil.copytree(rig.path("store/old"), rig.path("store/new"))
    rig.restore(source=place("new"), code=3).says(f"saved as {place('old')}", "--allow renamed")
    rig.ckpt("copy", place("new"), rig.path("away/kept"), "--allow", "renamed")
    # Its name counts, and not the path by which a host reaches it.
    assert rig.restore(source=rig.path("away").rename(rig.path("here")) / "kept")["id"] == old
    job.check()


def test_a_series_takes_only_its_own_snapshots_under_their_own_numbers(rig, key):
    job = rig.job(gpu=0)
    rig.save(job, to=rig.path("run/snap-000001"))
    rig.stop(job, to=rig.path("run/snap-000002"))
    rig.ckpt("copy", rig.path("run/snap-000001"), rig.path("other/snap-000004"))
    shutil.copytree(rig.path("run/snap-000001"), rig.path("run/snap-000003"))
    rig.path("other/snap-000004").rename(rig.path("run/snap-000004"))
    rig.ckpt("prune", rig.path("run"), "--keep", 1)
    assert rig.restore(source=rig.path("run"))["location"] == str(rig.path("run/snap-000002"))
    job.check()


@pytest.mark.simulated
def test_rescued_gpu_state_is_encrypted(rig, key):
    job = rig.job(gpu="200M")
    kill_after_some_records(rig, "save", "--stop", "--pid", job.pid, "--to", rig.path())
    # The recovery rescues the rest to the disk, and then finds no room on the GPU.
    rig.set("occupied", 1 << 40)
    for how in (NO_KEY, {}):
        rig.ckpt("recover", "--pid", job.pid, "--host-mem", "1M", code=5, **how)
    assert encodings_in(rig.root.rglob("*rescue*.pack")) == {5}
    rig.set("occupied", 0)
    rig.ckpt("recover", "--pid", job.pid)
    job.check()
