"""Snapshots in a bucket, and all that can go wrong on the way there."""

import itertools
import os
import random
import re
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

from harness import wait_until
from rig import Outcome
from s3_rig import Exchange, error_body


@pytest.fixture
def snapshot(rig):
    """One in a directory, of several packs' size."""
    job = rig.job(gpu="60M")
    rig.stop(job)
    return rig.path()


def is_manifest_put(exchange):
    return exchange.command == "PUT" and exchange.path.endswith("manifest.json")


@pytest.mark.parametrize("tracked", [False, True])
def test_a_job_goes_through_a_bucket_with_no_local_copy(rig, bucket, tracked):
    job, url = rig.job(tracked), bucket.url("a b/+%2F&<é>日本?#/ snap")
    rig.ckpt("check", "--pid", job.pid, "--to", url)
    saved = rig.stop(job, to=url)
    assert saved["location"] == url
    assert rig.ckpt("inspect", url)["id"] == saved["id"]
    assert [one["location"] for one in rig.ckpt("list", url.rpartition("/")[0])["snapshots"]] == [
        url
    ]
    rig.ckpt("verify", url)
    rig.ckpt("check", "--from", url)
    rig.restore("--spool", "/nonexistent", source=url)
    job.check()
    rig.save(job, to=url, code=3).says("--force")
    rig.save(job, "--force", to=url)
    assert not any(saved["id"] in key for key in bucket.names())
    rig.ckpt("delete", url)
    assert bucket.names() == []
    job.check()


def test_the_connections_of_a_big_host_do_not_take_the_jobs_pid(rig, bucket):
    last_pid = Path("/proc/sys/kernel/ns_last_pid")
    # ckpt needs some free PIDs before it knows the job's, and the lowest belong to the host.
    last_pid.write_text(str(max(int(last_pid.read_text()), 2000)))
    job = rig.job()
    rig.stop(job, to=bucket.url("snap"))
    free = [pid for pid in range(1, job.pid) if not Path(f"/proc/{pid}").exists()]
    last_pid.write_text(str(free[-60]))
    restored = rig.restore_copy(job, "--threads", 16, source=bucket.url("snap"))
    assert restored.pid == job.pid
    restored.check()


def test_downloaded_objects_are_a_snapshot(rig, bucket, snapshot):
    rig.ckpt("copy", snapshot, bucket.url("snap"))
    shutil.rmtree(snapshot)
    snapshot.mkdir()
    for key in bucket.names():
        rig.path(key).write_bytes(bucket.get(key))
    rig.ckpt("verify", snapshot)


def test_an_increment_uploads_only_what_is_new_and_outlives_its_parent(rig, bucket):
    job = rig.job(gpu="100M")
    rig.save(job, to=bucket.url("first+1"))
    whole = bucket.uploaded()
    rig.save(job, "--parent", bucket.url("first+1"), to=bucket.url("second"))
    assert bucket.uploaded() < whole / 3

    pack = next(key for key in bucket.names() if re.match(r"second/.*shared-00001", key))
    bucket.put(pack, os.urandom(len(bucket.get(pack))))
    rig.ckpt("verify", bucket.url("second"), code=4).says(pack)
    rig.stop(job, "--parent", bucket.url("second"), to=bucket.url("third"))
    assert 0 < bucket.uploaded() < whole / 2
    rig.ckpt("prune", bucket.url(), "--keep", 1)
    rig.restore(source=bucket.url("third"))
    job.check()


def matching_only_bare_etags(exchange):
    if exchange.headers.get("If-Match", "").startswith('"'):
        return exchange.answer(412, error_body("PreconditionFailed"))
    return exchange.relay()


def with_object_lock(exchange):
    if exchange.body and "Content-MD5" not in exchange.headers:
        why = b"Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests"
        return exchange.answer(400, error_body("InvalidRequest").replace(b"Made up.", why))
    return exchange.relay()


def copying_nothing(exchange):
    if "x-amz-copy-source" in exchange.headers:
        return exchange.answer(501, error_body("NotImplemented"))
    return exchange.relay()


def with_archived_packs(exchange):
    if exchange.headers.get("x-amz-copy-source", "").endswith("1.pack"):
        return exchange.answer(403, error_body("InvalidObjectState"))
    return exchange.relay()


@pytest.mark.parametrize(
    "store", [matching_only_bare_etags, with_object_lock, copying_nothing, with_archived_packs]
)
def test_stores_with_habits_of_their_own_take_a_replacement_and_an_increment(rig, bucket, store):
    bucket.proxy.respond = store
    job, first = rig.job(), bucket.url("first")
    rig.save(job, to=first)
    assert rig.save(job, "--force", to=first)["id"] == rig.ckpt("inspect", first)["id"]
    rig.stop(job, "--parent", first, to=bucket.url("second"))
    rig.ckpt("delete", first)
    rig.restore(source=bucket.url("second"))
    job.check()


def cut_short(exchange):
    status, body, headers = exchange.forward()
    exchange.answer(status, body, headers, only=len(body) // 2)
    exchange.hang_up()


def short_but_tidy(exchange):
    status, body, headers = exchange.forward()
    is_manifest = "manifest.json" in exchange.path or exchange.path.endswith(".claim")
    exchange.answer(
        status, body if is_manifest or status >= 300 else body[: len(body) // 2], headers
    )


def failing_late(exchange):
    if "x-amz-copy-source" not in exchange.headers:
        return exchange.relay()
    return exchange.answer(200, b"  \n" + error_body("InternalError"))


FAULTS = [
    Exchange.hang_up,
    cut_short,
    short_but_tidy,
    failing_late,
    lambda exchange: (exchange.forward(), exchange.hang_up()),
    lambda exchange: (exchange.forward(), exchange.answer(500, error_body("InternalError"))),
    lambda exchange: exchange.answer(503, error_body("SlowDown")),
    lambda exchange: exchange.answer(502, b"<html>Bad gateway"),
    lambda exchange: exchange.answer(400, error_body("RequestTimeout")),
    lambda exchange: exchange.answer(409, error_body("ConditionalRequestConflict")),
]


@pytest.mark.parametrize("fault", range(len(FAULTS)))
def test_every_request_outlasts_a_passing_fault(rig, bucket, fault):
    turns = {}

    def fail_every_first_try(exchange):
        request = (exchange.command, exchange.path, exchange.headers["Range"])
        is_first = next(turns.setdefault(request, itertools.cycle([True, False])))
        (FAULTS[fault] if is_first else Exchange.relay)(exchange)

    bucket.proxy.respond = fail_every_first_try
    job = rig.job(gpu="20M")
    rig.save(job, to=bucket.url("first"))
    rig.stop(job, "--parent", bucket.url("first"), to=bucket.url("second"))
    rig.ckpt("prune", bucket.url(), "--keep", 1)
    rig.restore(source=bucket.url("second"))
    job.check()
    assert all(re.match(r"second/.*(pack|index|json)$", key) for key in bucket.names())


def test_a_body_that_stalls_is_asked_for_again(rig, bucket, snapshot):
    rig.ckpt("copy", snapshot, bucket.url("snap"))
    is_over, packs = threading.Event(), itertools.count()
    rig.callback(is_over.set)

    def stall_once(exchange):
        if ".pack" not in exchange.path or next(packs):
            return exchange.relay()
        exchange.answer(*exchange.forward(), only=1000)
        return is_over.wait(300)

    bucket.proxy.respond = stall_once
    assert "stalled" in rig.ckpt("verify", bucket.url("snap"), "--verbose").stderr


@pytest.mark.parametrize("how", ["down", "full", "INT", "KILL"])
def test_a_save_that_ends_at_any_request_costs_neither_job_nor_snapshot(rig, bucket, how):
    job, url = rig.job(gpu="12M", host="2M"), bucket.url("snap")
    rig.save(job, to=url)
    for last in itertools.count():
        before, count = rig.ckpt("inspect", url)["id"], itertools.count()
        flags = ["--pid", job.pid, "--to", url, "--force", "--stop", "--peer-timeout", "0s"]

        def respond(exchange, last=last, count=count):
            number = next(count)
            if number == last and how in ("INT", "KILL"):
                save.send_signal(getattr(signal, f"SIG{how}"))  # noqa: B023
            if number >= last and how == "down":
                return (exchange.forward() if number == last else None, exchange.hang_up())
            if number >= last and how == "full" and exchange.command == "PUT":
                return exchange.answer(507, error_body("XMinioStorageFull"))
            return exchange.relay()

        bucket.proxy.respond = respond
        save = rig.spawn("save", *flags, "--json")
        outcome = Outcome(save, *save.communicate(timeout=60))
        bucket.proxy.respond = Exchange.relay
        assert outcome.code in (0, 1, 3, -9), outcome.stderr
        rig.ckpt("verify", url)
        rig.ckpt("prune", bucket.url())
        if not job.alive():
            assert rig.ckpt("inspect", url)["id"] != before
            break
        job.check()
    assert last >= 5
    job.reap()
    rig.restore(source=url)
    job.check()


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_of_two_writers_to_one_name_one_wins_whole(rig, bucket, snapshot, force):
    url, together = bucket.url("snap"), threading.Barrier(2, timeout=60)
    if force:
        rig.ckpt("copy", snapshot, url)

    def commit_together(exchange):
        if is_manifest_put(exchange):
            together.wait()
        exchange.relay()

    bucket.proxy.respond = commit_together
    writers = [rig.spawn("copy", snapshot, url, "--json", *force) for _ in range(2)]
    outcomes = [Outcome(writer, *writer.communicate(timeout=60)) for writer in writers]
    assert sorted((one.code, one.ids) for one in outcomes) == [(0, []), (1, ["destination-taken"])]
    rig.ckpt("verify", url)
    assert len({key[:21] for key in bucket.names()} - {"snap/manifest.json"}) == 1


def test_prune_clears_dead_uploads_and_no_others(rig, bucket, snapshot):
    arrived, go_on = threading.Event(), threading.Event()
    rig.callback(go_on.set)

    def hold_the_commit(exchange):
        if is_manifest_put(exchange):
            arrived.set()
            go_on.wait(60)
        exchange.relay()

    bucket.proxy.respond = hold_the_commit
    writer = rig.spawn("copy", snapshot, bucket.url("slow"), "--json")
    assert arrived.wait(60)
    bucket.put("notes/todo.pack", b"mine")
    bucket.put("elsewhere/00000000000000aa-00000.pack", b"of another host")
    before = bucket.names()
    rig.ckpt("prune", bucket.url())
    assert bucket.names() == before

    # The slow writer is taken for dead too, and must notice.
    bucket.proxy.clock_ahead = 3700
    rig.ckpt("prune", bucket.url())
    go_on.set()
    assert Outcome(writer, *writer.communicate(timeout=60)).ids == ["upload-lost"]
    assert bucket.names() == ["notes/todo.pack"]


def test_listings_are_followed_through_their_pages(rig, bucket, snapshot):
    rig.ckpt("copy", snapshot, bucket.url("z"))
    for number in range(1010):
        bucket.put(f"data-{number}", b"")
    bucket.proxy.seen.clear()
    assert [one["location"] for one in rig.ckpt("list", bucket.url())["snapshots"]] == [
        bucket.url("z")
    ]
    assert any("continuation-token" in path for _, path, _ in bucket.proxy.seen)
    rig.ckpt("copy", snapshot, bucket.url("data-7"), code=3).says("is an object")


def test_lost_and_changed_objects_are_damage_and_a_removal_is_not(rig, bucket, snapshot):
    url = bucket.url("snap")
    rig.ckpt("copy", snapshot, url)
    for key in random.sample(bucket.names(), 3):
        body = bucket.get(key)
        for changed in (body[:-1], body[:100] + bytes([body[100] ^ 1]) + body[101:]):
            bucket.put(key, changed)
            rig.restore(source=url, code=4).says()
        bucket.put(key, body)

    def remove_at_the_first_pack(exchange):
        if ".pack" in exchange.path:
            for key in reversed(bucket.names()):
                bucket.delete(key)
        exchange.relay()

    bucket.proxy.respond = remove_at_the_first_pack
    rig.ckpt("verify", url, code=1).says("removed while")


def test_ctrl_c_ends_the_wait_for_a_busy_store(rig, bucket):
    bucket.proxy.respond = lambda exchange: exchange.answer(503, error_body("SlowDown"))
    job = rig.job()
    save = rig.spawn("save", "--pid", job.pid, "--to", bucket.url("snap"), "--json")
    wait_until(lambda: len(bucket.proxy.seen) > 4, "some tries")
    time.sleep(0.5)
    assert len(bucket.proxy.seen) < 20
    save.send_signal(signal.SIGINT)
    assert Outcome(save, *save.communicate(timeout=30)).ids[0] == "interrupted"
    job.check()


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_a_store_that_ignores_a_condition_is_refused_before_the_pause(rig, bucket, header):
    def ignore_it(exchange):
        if header not in exchange.headers or exchange.command != "PUT":
            return exchange.relay()
        bucket.put(exchange.path.split("/", 2)[2], exchange.body)
        return exchange.answer(200, headers={"etag": '"1"'})

    bucket.proxy.respond = ignore_it
    job = rig.job()
    refused = rig.save(job, "--stop", "--force", to=bucket.url("snap"), code=3)
    refused.says(header.lower(), "conditional writes")
    assert "lock" not in refused["phases"] and "paused_seconds" not in refused
    assert bucket.names() == []
    rig.assert_unharmed(job)


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_CA_BUNDLE"])
def test_a_blank_variable_does_not_widen_where_a_snapshot_may_go(rig, bucket, variable):
    # Whatever is meant for AWS ends at the proxy.
    env = {variable: " ", "https_proxy": bucket.proxy.url, "no_proxy": "127.0.0.1"}
    rig.ckpt("list", bucket.url(), env=env, code=3).says(f"{variable} is set, but blank")
