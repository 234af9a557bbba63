"""A snapshot pays only for what changed, and still stands alone."""

import os
import re
import shutil

import pytest

from harness import memory_job
from rig import biggest_pack, flip

# The tests compare sizes, and what `auto` compresses depends on the host's load.
ALIKE = ["--compress", "always"]


@pytest.fixture
def job(rig):
    job = rig.start(memory_job(80))
    rig.save(job, *ALIKE, to=rig.path("parent"))
    job.change()
    return job


def child(rig, job, *arguments, **options):
    return rig.save(job, "--parent", rig.path("parent"), *ALIKE, *arguments, **options)


def assert_restores(rig, job, source=None):
    rig.ckpt("verify", source or rig.path())
    job.end()
    rig.restore(source=source)
    job.check()


@pytest.mark.parametrize("flags", [[], ["--stop"]])
def test_only_changes_are_written_and_either_snapshot_can_be_deleted(rig, job, flags):
    saved = child(rig, job, *flags)
    assert saved["own_bytes"] < 0.15 * saved["stored_bytes"]
    assert saved["reused_bytes"] > 70 << 20
    assert biggest_pack(rig.path()).stat().st_nlink == 2
    shown = rig.ckpt("inspect", rig.path())
    assert (shown["own_bytes"], shown["shared_bytes"]) == (
        saved["own_bytes"],
        saved["shared_bytes"],
    )
    rig.path("parent").rename(rig.path("moved"))
    assert_restores(rig, job, rig.path("moved"))
    shutil.rmtree(rig.path("moved"))
    assert_restores(rig, job)


def test_a_gpu_image_is_shared_too(rig):
    job = rig.job(gpu="200M", host="1M", children=2)
    first = rig.save(job, *ALIKE, to=rig.path("parent"))
    # The two children hold the same data.
    assert first["reused_bytes"] > 100 << 20
    saved = child(rig, job, "--stop")
    assert saved["own_bytes"] < 0.1 * first["stored_bytes"]
    assert_restores(rig, job)


@pytest.mark.simulated
def test_the_parent_is_read_before_the_pause(rig):
    job = rig.job(gpu="100M")
    rig.save(job, to=rig.path("parent"))
    # The driver and ckpt then log their calls in one file.
    (rig.gpu / "calls").unlink()
    log = {"FAULT_LOG": rig.gpu / "calls"}
    assert child(rig, job, "--stop", "--io", "sync", fault=log)["reused_bytes"] > 50 << 20
    before, _, during = (rig.gpu / "calls").read_text().partition("Lock")
    reads = re.compile("^pread .*-shared-", re.MULTILINE)
    assert len(reads.findall(before)) > 20
    assert "Checkpoint" in during
    assert not reads.search(during)


def test_a_snapshot_can_replace_its_own_parent(rig, job):
    assert child(rig, job, "--force", to=rig.path("parent"))["shared_bytes"] > 0
    assert_restores(rig, job, rig.path("parent"))


def test_on_another_file_system_the_packs_are_copied(rig, job, mount):
    snapshot = mount("256M") / "snap"
    assert "copied" in child(rig, job, to=snapshot).stderr
    shutil.rmtree(rig.path("parent"))
    assert_restores(rig, job, snapshot)


@pytest.mark.parametrize("damage", ["flipped", "cut", "no pack", "index", "gone"])
def test_a_damaged_parent_costs_neither_the_job_nor_the_snapshot(rig, job, damage):
    pack = biggest_pack(rig.path("parent"))
    if damage == "flipped":
        for offset in range(100, pack.stat().st_size, 5 << 20):
            flip(pack, offset)
    elif damage == "cut":
        pack.write_bytes(pack.read_bytes()[: 4 << 20])
    elif damage == "index":
        flip(next(rig.path("parent").glob("*.index")), 100)
    else:
        shutil.rmtree(rig.path("parent")) if damage == "gone" else pack.unlink()
    assert str(rig.path("parent")) in child(rig, job, "--stop").stderr
    assert_restores(rig, job)


def test_a_pack_that_is_mostly_dead_is_no_longer_shared(rig, job):
    fresh = rig.ckpt("inspect", rig.path("parent"))["stored_bytes"]
    # Its inode's number may pass to a new pack, so the file itself is asked.
    oldest = rig.enter_context(biggest_pack(rig.path("parent")).open("rb"))
    for _ in range(15):
        for _ in range(2):
            job.change()
        assert child(rig, job, "--force", to=rig.path("parent"))["stored_bytes"] < 2.2 * fresh
    assert os.fstat(oldest.fileno()).st_nlink == 0
    assert_restores(rig, job, rig.path("parent"))


@pytest.mark.simulated
@pytest.mark.parametrize("at", ["pwrite:20", "fsync:2"])
def test_a_job_whose_chunks_were_reused_recovers_without_the_parent(rig, at):
    job = rig.job(gpu="100M")
    rig.save(job, to=rig.path("parent"))
    fault = {"FAULT": "both", "FAULT_AT": at, "FAULT_PATH": rig.root}
    assert child(rig, job, "--stop", "--io", "sync", fault=fault, code=None).code == -9
    assert list(rig.root.glob(".ckpt-partial-*/*shared*"))
    shutil.rmtree(rig.path("parent"))
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)


def test_a_server_is_sent_only_what_it_lacks_or_has_damaged(rig, job):
    server = rig.serve()
    whole = rig.ckpt("copy", rig.path("parent"), server.url("one"))["sent_bytes"]
    assert rig.ckpt("copy", rig.path("parent"), server.url("two"))["sent_bytes"] < 0.01 * whole
    pack = biggest_pack(server.directory / "one")
    flip(pack, pack.stat().st_size // 2)
    assert rig.save(job, *ALIKE, to=server.url("three"))["sent_bytes"] < 0.2 * whole
    for name in ("one", "two"):
        shutil.rmtree(server.directory / name)
    assert_restores(rig, job, server.url("three"))
