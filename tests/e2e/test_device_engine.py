"""Every verb on jobs that were started with `ckpt run --track`."""

import os
import shutil
import time

import pytest

from harness import descendants, number_in, wait_until
from rig import (
    BUILD,
    REAL_GPU,
    TRACK,
    assert_holds_no_more,
    biggest_pack,
    flip,
    holdings,
    taken_early,
)

MIB = 1 << 20


def chunks_out(rig):
    """How many chunks have crossed PCIe since the last call."""
    log = rig.gpu / "encoded"
    count = len(log.read_text().split()) if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


def busy_job(rig):
    return rig.start([*TRACK, BUILD / "bin/busy_job"])


@pytest.mark.parametrize("flags", [[], ["--compress", "never"], ["--io", "sync"]], ids=str)
def test_stop_and_restore(rig, flags):
    job = rig.job(tracked=True, children=2)
    saved = rig.stop(job, *flags)
    assert saved["engine"] == "device"
    assert (saved["stored_bytes"] < 0.7 * saved["raw_bytes"]) or flags
    rig.ckpt("verify", rig.path(), env={"LD_LIBRARY_PATH": ""})
    rig.ckpt("copy", rig.path(), rig.path("copy"), env={"LD_LIBRARY_PATH": ""})
    assert rig.restore(source=rig.path("copy"))["engine"] == "device"
    rig.assert_unharmed(job)


@pytest.mark.parametrize("children", [1, 2])
@pytest.mark.parametrize("place", ["disk", "tmpfs", "peer"])
def test_a_plain_save_stores_the_memory_behind_the_running_job(rig, mount, place, children):
    job = rig.job(tracked=True, children=children)
    to = rig.serve().url("snap") if place == "peer" else rig.path()
    to = mount("1G") / "snap" if place == "tmpfs" else to
    phases = list(rig.save(job, to=to)["phases"])
    assert phases.index("unlock") < phases.index("gpu_drain")
    job.check()
    clone = rig.restore_copy(job, "--clone", source=to)
    clone.check()
    rig.ckpt("suspend", "--pid", clone.pid)
    rig.ckpt("resume", "--pid", clone.pid)
    clone.check()


@pytest.mark.parametrize("flags", [[], ["--keep-buffer"], ["--to"]], ids=str)
def test_suspend_and_resume(rig, flags):
    job = rig.job(tracked=True, children=2)
    flags = [*flags, *[rig.path()] * (flags == ["--to"])]
    for _ in range(2):
        assert rig.ckpt("suspend", "--pid", job.pid, *flags)["engine"] == "device"
        assert rig.ckpt("status", "--pid", job.pid)["state"] == "suspended"
        assert rig.ckpt("resume", "--pid", job.pid)["engine"] == "device"
        rig.assert_unharmed(job)


@pytest.mark.parametrize("flags", [[], ["--precopy"]], ids=str)
def test_migrate(rig, flags):
    server = rig.serve("--allow-restore")
    job = rig.job(tracked=True, children=1)
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", server.url(), "--clone", *flags)
    assert (moved["engine"], job.alive()) == ("device", False)
    assert (moved["reused_bytes"] > 30 * MIB) == bool(flags)
    rig.adopt(moved["pid"], job.log, 2).check()


def job_to_fill_early(rig):
    """The job, and fewer MiB than it has of data. Both are above a 32nd of the GPU."""
    rig.set("total", 1 << 30)
    size, least = ("12G", 7 << 10) if REAL_GPU else ("60M", 40)
    return rig.job(tracked=True, gpu=size, host="1M"), least


@pytest.mark.parametrize("place", ["disk", "tmpfs"])
@pytest.mark.alone
def test_a_restore_takes_what_was_filled_early(rig, mount, place):
    job, least = job_to_fill_early(rig)
    snapshot = (mount("16G") if place == "tmpfs" else rig.root) / "snap"
    rig.stop(job, to=snapshot)
    said = rig.restore_once_filled(source=snapshot)
    assert sum(taken_early(said)) > least, said
    assert "read again" not in said
    job.check()
    # The driver would refuse a process that had kept a block.
    for verb in ("suspend", "resume"):
        rig.ckpt(verb, "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.alone
def test_a_migration_takes_what_was_filled_early(rig):
    job, least = job_to_fill_early(rig)
    server = rig.serve("--allow-restore", "--verbose")
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", server.url(), "--clone", "--precopy")
    said = server.log.read_text()
    assert sum(taken_early(said)) > least, said
    # So the blocks have outlived the process that filled them, before the pause.
    assert said.count(" early\n") == 2, said
    assert said.index(" early\n") < said.index(" commit "), said
    assert "read again" not in said
    rig.adopt(moved["pid"], job.log).check()


@pytest.mark.parametrize("engine", ["stream", "driver"])
def test_the_other_engines_take_a_tracked_job_too(rig, engine):
    job = rig.job(tracked=True)
    rig.ckpt("suspend", "--pid", job.pid, "--keep-buffer")
    rig.ckpt("resume", "--pid", job.pid)
    assert rig.stop(job, "--engine", engine)["engine"] == engine
    rig.restore()
    # What it wrote is no use to the device engine as a parent, and no harm.
    assert rig.stop(job, "--parent", rig.path(), to=rig.path("child"))["engine"] == "device"
    rig.restore(source=rig.path("child"))
    rig.assert_unharmed(job)


def test_an_untracked_job_is_refused_with_the_remedy(rig):
    job = rig.job()
    for command in (["check"], ["suspend"], ["save", "--to", rig.path()]):
        rig.ckpt(*command, "--pid", job.pid, "--engine", "device", code=3).says("run --track")


def test_a_job_of_tracked_untracked_and_forked_processes(rig):
    job = rig.python("partly_tracked", ready=3, prefix=TRACK)
    assert rig.save(job, to=rig.path("first"))["engine"] == "device"
    rig.stop(job)
    rig.restore()
    job.check()


def test_a_job_whose_threads_never_stop(rig, record_property):
    job = busy_job(rig)
    cycles = int(os.environ.get("CKPT_CYCLES", "8"))
    start = time.monotonic()
    for cycle in range(cycles):
        if cycle % 8 == 3:
            assert rig.save(job, "--force")["engine"] == "device"
        elif cycle % 16 == 7:
            rig.stop(job, "--force")
            rig.restore()
        else:
            flags = [["--keep-buffer"], [], ["--to", rig.path("state")]][cycle % 3]
            assert rig.ckpt("suspend", "--pid", job.pid, *flags)["engine"] == "device"
            rig.ckpt("resume", "--pid", job.pid)
        job.check()
    record_property("cycles, seconds:", (cycles, round(time.monotonic() - start)))
    rig.assert_tidy(job)


@pytest.mark.simulated
def test_zeros_never_cross_and_unchanged_chunks_do_not_cross_again(rig):
    job = rig.job(tracked=True, gpu="64M")  # 4 of its 32 chunks are zeros
    for expected in (1 + 28, 0):  # the first is the kernels' self-test
        rig.ckpt("suspend", "--pid", job.pid, "--keep-buffer")
        assert chunks_out(rig) == expected
        rig.ckpt("resume", "--pid", job.pid)
    rig.save(job, to=rig.path("parent"))
    assert chunks_out(rig) == 28
    rig.save(job, "--parent", rig.path("parent"), to=rig.path("child"))
    rig.stop(job, "--parent", rig.path("child"))
    assert chunks_out(rig) == 0
    for name in ("parent", "child"):
        shutil.rmtree(rig.path(name))
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.simulated
@pytest.mark.parametrize("flags", [[], ["--stop"]], ids=str)
def test_what_is_damaged_in_a_parent_is_fetched_anew(rig, flags):
    job = rig.job(tracked=True, host="1M")
    rig.save(job, to=rig.path("parent"))
    chunks_out(rig)
    pack = biggest_pack(rig.path("parent"))
    for offset in range(5000, pack.stat().st_size, 4 * MIB):
        flip(pack, offset)
    rig.save(job, "--parent", rig.path("parent"), *flags)
    assert 0 < chunks_out(rig) < 18
    job.end()
    rig.restore()
    job.check()


@pytest.mark.simulated
def test_repeated_chunks_cross_once_and_mapped_memory_keeps_its_handles(rig):
    job = rig.python("mapped_memory", prefix=TRACK)
    rig.stop(job)
    assert chunks_out(rig) == 2  # with the self-test
    (rig.gpu / "decoded").unlink()
    rig.restore()
    assert len((rig.gpu / "decoded").read_text().split()) == 1
    job.check()


def test_the_jobs_own_mappings_survive_every_verb(rig):
    job = rig.python("mapped_memory", prefix=TRACK)
    rig.save(job)
    job.check()
    rig.ckpt("suspend", "--pid", job.pid)
    rig.ckpt("resume", "--pid", job.pid)
    job.check()
    job.end()
    rig.restore()
    job.check()


@pytest.mark.simulated
def test_ram_is_kept_only_when_asked_and_is_smaller_than_the_memory(rig):
    def anonymous():
        return number_in(f"/proc/{job.pid}/status", "RssAnon") * 1024

    job = rig.job(tracked=True, gpu="192M")
    idle = anonymous()
    rig.ckpt("suspend", "--pid", job.pid, "--keep-buffer")
    rig.ckpt("resume", "--pid", job.pid)
    assert 0.5 < (anonymous() - idle) / (192 * MIB) < 0.75
    rig.ckpt("suspend", "--pid", job.pid)
    rig.ckpt("resume", "--pid", job.pid)
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    assert anonymous() - idle < 24 * MIB


@pytest.mark.simulated
def test_it_moves_to_another_gpu(rig):
    rig.set("count", 2)
    job = rig.job(tracked=True)
    rig.stop(job)
    rig.restore("--gpu", 1)
    assert list(rig.gpu.glob("dev/nvidia-mapped-1-*"))
    rig.save(job, "--force")
    rig.ckpt("suspend", "--pid", job.pid)
    rig.set("occupied-1", 1 << 40)
    rig.ckpt("resume", "--pid", job.pid, "--gpu", 0)
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_one_process_on_two_gpus(rig):
    rig.set("count", 2)
    job = rig.python("on_two_gpus", prefix=TRACK)
    rig.save(job)
    job.check()
    rig.stop(job, "--force")
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.parametrize("flags", [[], ["--stop"]], ids=str)
@pytest.mark.alone
def test_a_job_that_has_filled_the_gpu(rig, flags):
    if not REAL_GPU:
        rig.set("total", 160 * MIB)
    job = rig.python("fill_the_gpu", prefix=TRACK)
    assert rig.save(job, *flags)["engine"] == "device"
    if flags:
        job.reap()
        rig.restore()
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path("state"))
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_without_room_for_shadows_new_chunks_are_stored_during_the_pause(rig):
    rig.set("total", 16 << 30)
    rig.set("occupied", (16 << 30) - 400 * MIB)
    job = rig.job(tracked=True)
    rig.save(job)
    assert len((rig.gpu / "decoded").read_text().split()) == 1  # the self-test
    job.check()
    job.end()
    rig.restore()
    job.check()


@pytest.mark.simulated
@pytest.mark.parametrize("free", [8 << 30, 400 * MIB, 100 * MIB], ids=["room", "little", "none"])
def test_by_default_a_save_to_disk_has_a_spool_and_sends_only_what_has_changed(rig, free):
    rig.set("occupied", (16 << 30) - free)
    job = rig.job(tracked=True)
    first = rig.save(job, to=rig.path("parent"), spool=False)
    assert ("write" in first["phases"], "--spool" in first.stderr) == (True, False)
    chunks_out(rig)
    rig.save(job, "--parent", rig.path("parent"), spool=False)
    # Memory that cannot stay on the GPU comes back sooner from the spool than from the parent.
    assert (chunks_out(rig) == 0) == (free > 256 * MIB)
    job.check()
    job.end()
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.simulated
def test_an_allocation_waits_for_the_shadows_rather_than_fail(rig):
    rig.set("total", 512 * MIB)
    job = rig.python("take_more", rig.path("go"), 300 * MIB, prefix=TRACK)
    slow = {"FAULT_SLOW_US": 100_000, "FAULT_PATH": rig.root}
    save = ["save", "--pid", job.pid, "--to", rig.path(), "--io", "sync", "--json"]
    with rig.spawn(*save, fault=slow) as process:
        wait_until(lambda: list(rig.root.glob(".ckpt-partial-*/*.pack")), "the pause")
        rig.path("go").touch()
        assert "gpu_drain" in process.stdout.read()
    assert process.returncode == 0
    job.check()


def test_many_cycles_leave_nothing_in_the_job(rig):
    job = rig.job(tracked=True, gpu="8M", host="1M")
    seen, gpu_bytes = [], []
    for _ in range(3):
        rig.save(job, "--force")
        gpu_bytes.append(rig.ckpt("status", "--pid", job.pid)["processes"][0]["gpu_bytes"])
        seen.append(holdings(job))
    assert gpu_bytes[1] == gpu_bytes[2]
    assert_holds_no_more(job, seen[1])
    assert descendants(job.pid) == [job.pid]
