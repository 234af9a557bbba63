"""`restore --cache`: a bucket or a peer is read once for each node."""

import concurrent.futures
import json

import pytest

from rig import REAL_GPU, biggest_pack, flip
from test_containers import JOB, Container


@pytest.fixture
def cache(rig):
    return rig.path("copies")


def saved(rig, to, *options):
    rig.stop(rig.job(gpu="8M", host="4M"), *options, to=to)


def restored(rig, source, *options):
    log = rig.new_log()
    outcome = rig.restore("--clone", "--stdout", log, *options, source=source)
    copy = rig.adopt(outcome["pid"], log)
    copy.check()
    copy.end()
    return outcome


def fetched(bucket):
    """The paths that were asked for since the last call."""
    seen, bucket.proxy.seen = bucket.proxy.seen, []
    return [path for _, path, _ in seen]


@pytest.mark.parametrize("encrypted", [False, True])
def test_the_second_restore_reads_only_the_manifest(rig, bucket, cache, encrypted):
    rig.ckpt("keygen", rig.path("secret"))
    key = ["--encrypt-key", rig.path("secret")] * encrypted
    saved(rig, bucket.url("a"), "--compress", "never", *key)
    restored(rig, bucket.url("a"), "--cache", cache, *key)
    assert any(".pack" in path for path in fetched(bucket))
    restored(rig, bucket.url("a"), "--cache", cache, *key)
    assert fetched(bucket) == [f"/{bucket.name}/a/manifest.json"]

    (copy,) = cache.iterdir()
    assert any(b"sample_job" in file.read_bytes() for file in copy.iterdir()) != encrypted
    assert cache.stat().st_mode & 0o077 == 0
    if encrypted:
        assert "key-needed" in rig.restore("--cache", cache, source=bucket.url("a"), code=3).ids


def test_a_snapshot_that_was_replaced_or_deleted_does_not_come_from_the_cache(rig, cache):
    url = rig.serve().url("a")
    rig.env["CKPT_CACHE_SNAPSHOTS"] = str(cache)
    saved(rig, url)
    first = restored(rig, url)["id"]
    saved(rig, url, "--force")
    assert restored(rig, url)["id"] != first
    assert len(list(cache.iterdir())) == 2
    rig.ckpt("delete", url)
    assert "no-snapshot" in rig.restore(source=url, code=3).ids


def test_restores_that_start_together_fetch_once(rig, bucket, cache):
    saved(rig, bucket.url("a"))
    logs = [rig.new_log() for _ in range(3)]
    fetched(bucket)

    def restore(log):
        return rig.restore("--clone", "--stdout", log, "--cache", cache, source=bucket.url("a"))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        outcomes = list(threads.map(restore, logs))
    copies = [rig.adopt(one["pid"], log) for one, log in zip(outcomes, logs, strict=True)]
    assert sum(".index" in path for path in fetched(bucket)) == 1
    for copy in copies:
        copy.check()
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("harm", ["flip", "cut", "manifest"])
def test_a_damaged_copy_is_fetched_anew_and_no_older_snapshot_is_taken(rig, cache, harm):
    server = rig.serve()
    job = rig.job(gpu="8M", host="4M")
    for number in (1, 2):
        newest = rig.save(job, to=server.url(f"a.snap-{number:06}"))["id"]
    restored(rig, server.url("a"), "--cache", cache)
    (copy,) = cache.iterdir()
    if harm == "flip":
        flip(biggest_pack(copy), biggest_pack(copy).stat().st_size // 2 // 4096 * 4096 + 100)
    else:
        (biggest_pack(copy) if harm == "cut" else copy / "manifest.json").write_text("{")
    outcome = restored(rig, server.url("a"), "--cache", cache)
    assert (outcome["id"], outcome["passed_over"]) == (newest, [])
    rig.ckpt("verify", copy)


def test_a_copy_cannot_stand_in_for_another(rig, cache):
    server = rig.serve()
    job = rig.job(gpu="8M", host="4M")
    ids = [rig.save(job, to=server.url(name))["id"] for name in "ab"]
    for name in "ab":
        restored(rig, server.url(name), "--cache", cache)
    one, other = cache.iterdir()
    for source, target in ((one, cache / "x"), (other, one), (cache / "x", other)):
        source.rename(target)
    assert [restored(rig, server.url(name), "--cache", cache)["id"] for name in "ab"] == ids


def test_the_copy_that_has_gone_unused_longest_makes_room(rig, cache):
    server = rig.serve()
    job = rig.job(gpu="8M", host="4M")
    saves = {name: rig.save(job, to=server.url(name)) for name in "abc"}
    a, b, c = (one["stored_bytes"] for one in saves.values())
    size = a + max(b, c) + 4096
    cache.mkdir(0o700)
    (cache / "not ours").write_text("stays")
    for name in "abac":
        restored(rig, server.url(name), "--cache", cache, "--cache-size", size)
    kept = {json.loads(file.read_text())["id"] for file in cache.glob("*/manifest.json")}
    assert kept == {saves["a"]["id"], saves["c"]["id"]}
    assert (cache / "not ours").exists()


@pytest.mark.parametrize("trouble", ["too small", "a file", "open to all", "out of inodes"])
def test_a_cache_that_is_of_no_use_costs_only_a_note(rig, cache, mount, trouble):
    url = rig.serve().url("a")
    saved(rig, url)
    if trouble == "a file":
        cache.touch()
    elif trouble == "open to all":
        cache.mkdir()
        cache.chmod(0o777)
    elif trouble == "out of inodes":
        cache = mount("200M,nr_inodes=5")
    size = "1M" if trouble == "too small" else "1G"
    outcome = restored(rig, url, "--cache", cache, "--cache-size", size)
    assert "the cache is of no use" in outcome.stderr
    assert not cache.is_dir() or list(cache.iterdir()) == []


def test_a_restore_that_fails_leaves_no_copy(rig, cache):
    url = rig.serve().url("a")
    saved(rig, url)
    failing = rig.wrap_criu("[[ $* == *restore* ]] && exit 1")
    rig.restore("--cache", cache, *failing, source=url, code=1)
    assert list(cache.iterdir()) == []


@pytest.mark.skipif(REAL_GPU, reason="mocks the driver's mounts")
def test_each_namespace_has_a_cache_that_its_pods_cannot_write_to(rig, image, bucket):
    rig.path("tenants.json").write_text(
        json.dumps({"*": {"locations": [bucket.url("{namespace}")]}})
    )
    original = Container(rig, image, "one", f"exec {JOB}").start()
    rig.ckpt("save", "--pid", original.pid, "--to", bucket.url("team/warm"))
    Container(rig, image, "first", f"exec {JOB}").start_from("warm").check()
    fetched(bucket)
    Container(rig, image, "second", f"exec {JOB}").start_from("warm").check()
    assert fetched(bucket) == [f"/{bucket.name}/team/warm/manifest.json"]
    assert len(list(rig.path("cache/pods/team").iterdir())) == 1

    nosy = Container(rig, image, "nosy", f"exec {JOB}")
    nosy.bind(rig.path("cache/pods"), "/data")
    assert "could write to its snapshots" in nosy.start_from("warm", code=3).log.read_text()
