import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import number_in, script, wait_until
from rig import TRACK, biggest_pack, flip
from tenants import request

pytestmark = [pytest.mark.simulated, pytest.mark.job_size("small")]

OTHER_TOOL = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1"); cuda.cuInit(0)
for call in sys.argv[2:]:
    assert getattr(cuda, "cuCheckpointProcess" + call)(int(sys.argv[1]), bytes(64)) == 0
"""


def other_tool(rig, job, *calls):
    return subprocess.Popen([sys.executable, "-c", OTHER_TOOL, str(job.pid), *calls], env=rig.env)


def anonymous_mib(job):
    return number_in(f"/proc/{job.pid}/status", "RssAnon") >> 10


@pytest.mark.parametrize("flags", [[], ["--keep-buffer"], ["--engine", "driver"], ["--to"]])
@pytest.mark.job_size("usual")
def test_suspend_frees_the_gpu_and_resume_undoes_it(rig, flags):
    job = rig.job(children=2)
    for _ in range(3):
        rig.ckpt("suspend", "--pid", job.pid, *flags, *[rig.path()] * (flags == ["--to"]))
        assert [pid for pid in job.pids if list(rig.gpu.glob(f"dev/*-vram-*-{pid}"))] == []
        status = rig.ckpt("status", "--pid", job.pid)
        assert status["state"] == "suspended"
        assert [p["state"] for p in status["processes"]] == ["no-cuda", *["checkpointed"] * 2]
        rig.ckpt("resume", "--pid", job.pid)
        rig.assert_unharmed(job)
    assert not rig.path().exists()
    assert rig.ckpt("status", "--pid", job.pid)["state"] == "running"


def test_ram_skips_zeros_and_is_freed_unless_kept(rig):
    job = rig.job(gpu="512M")  # with two runs of 68 MiB of zeros
    base = anonymous_mib(job)
    threads = number_in(f"/proc/{job.pid}/status", "Threads")
    rig.ckpt("suspend", "--pid", job.pid, "--keep-buffer")
    assert 330 < anonymous_mib(job) - base < 470
    assert number_in(f"/proc/{job.pid}/status", "Threads") == threads
    rig.ckpt("resume", "--pid", job.pid)
    assert anonymous_mib(job) - base > 330
    rig.ckpt("suspend", "--pid", job.pid)
    rig.ckpt("resume", "--pid", job.pid)
    wait_until(lambda: anonymous_mib(job) - base < 20, "the RAM to be freed")
    job.check()


def test_a_kept_buffer_does_not_end_up_in_a_snapshot(rig):
    job = rig.job(gpu="200M")
    rig.ckpt("suspend", "--pid", job.pid, "--keep-buffer")
    rig.ckpt("resume", "--pid", job.pid)
    assert rig.save(job)["raw_bytes"] < 260 << 20


def test_commands_out_of_order_are_refused(rig):
    job = rig.job()
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path("state"))
    rig.ckpt("suspend", "--pid", job.pid, code=3).says("is suspended", "ckpt resume")
    rig.ckpt("suspend", "--pid", job.pid, "--keep-context", code=3).says("ckpt resume")
    rig.save(job, "--force", to=rig.path("state"), code=3).says("is in use")
    rig.restore(source=rig.path("state"), code=3).says("ckpt resume")
    rig.save(rig.job(), "--force", to=rig.path("state"), code=3).says("is in use")
    rig.ckpt("resume", "--pid", job.pid)
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)
    rig.ckpt("suspend", "--pid", rig.job(gpu=0).pid, code=3).says("do not use CUDA")


@pytest.mark.parametrize("fault", ["moved", "damaged", "older"])
def test_a_bad_directory_is_named_before_the_driver_is_asked(rig, fault):
    job = rig.job()
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    shutil.copytree(rig.path(), rig.path("older"))
    rig.ckpt("resume", "--pid", job.pid)
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    shutil.copytree(rig.path(), rig.path("good"))
    if fault == "damaged":
        pack = biggest_pack(rig.path())
        flip(pack, pack.stat().st_size // 2)
    else:
        shutil.rmtree(rig.path())
    if fault == "older":
        rig.path("older").rename(rig.path())

    restores = rig.driver_calls().count("Restore")
    failed = rig.ckpt("resume", "--pid", job.pid, code=4 if fault == "damaged" else 3)
    failed.says(str(rig.path()), "--from")
    assert rig.driver_calls().count("Restore") == restores
    assert rig.ckpt("status", "--pid", job.pid)["state"] == "suspended"
    rig.ckpt("resume", "--pid", job.pid, "--from", rig.path("good"))
    rig.assert_unharmed(job)
    rig.ckpt("verify", rig.path("good"))


def test_another_tool_can_restore_from_ram(rig):
    job = rig.job()
    rig.ckpt("suspend", "--pid", job.pid)
    assert other_tool(rig, job, "Restore", "Unlock").wait(60) == 0
    job.check()
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)


def test_another_tool_waits_for_state_on_disk_and_never_gets_zeros(rig):
    job = rig.job()
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    restorer = other_tool(rig, job, "Restore")
    wait_until(lambda: list(rig.gpu.glob("dev/*-vram-*")), "the restore to begin")
    with pytest.raises(subprocess.TimeoutExpired):
        restorer.wait(0.5)
    rig.ckpt("resume", "--pid", job.pid)
    assert restorer.wait(60) == 0
    rig.assert_unharmed(job)


@pytest.mark.parametrize("calls", [["Lock"], ["Lock", "Checkpoint"]])
def test_recover_takes_over_from_another_tool(rig, calls):
    job = rig.job()
    assert other_tool(rig, job, *calls).wait(60) == 0
    rig.save(job, code=3).says("another tool", "ckpt recover")
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)


def test_a_lost_journal_costs_only_the_directorys_name(rig):
    job = rig.job()
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    next(rig.state.glob("*.journal")).unlink()
    rig.ckpt("resume", "--pid", job.pid, code=4).says("--from")
    rig.ckpt("resume", "--pid", job.pid, "--from", rig.path())
    rig.assert_unharmed(job)


def test_zeros_of_a_tracked_job_need_no_ram_to_be_suspended(rig):
    """JAX reserves three quarters of a GPU, which can be more than the host has."""
    limited = rig.limit_memory(1 << 30)
    blank = rig.start([*limited, *TRACK, *script("tenant_job", "driver", 8)])
    assert request(blank, "grow", 1024) == "ok"
    rig.leave_headroom(700 << 20)
    digest = request(blank, "digest")
    rig.ckpt("suspend", "--pid", blank.pid)
    rig.ckpt("resume", "--pid", blank.pid)
    assert request(blank, "digest") == digest


@pytest.mark.long
def test_a_job_with_less_ram_than_gpu_memory_streams_but_cannot_go_to_ram(rig):
    limited = rig.limit_memory(480 << 20)
    job = rig.start([*limited, *rig.sample_command(gpu="1G")])
    rig.ckpt("suspend", "--pid", job.pid, prefix=limited, code=3).says("--to")
    rig.save(job, "--engine", "driver", prefix=limited, code=3).says("stream engine")
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path("state"), prefix=limited)
    rig.ckpt("resume", "--pid", job.pid, prefix=limited)
    rig.save(job, prefix=limited)
    job.check()

    # With the disk failing too, the rest fits nowhere. The job waits; nothing is killed.
    broken = {"FAULT": "EIO", "FAULT_AT": "pwrite:5", "FAULT_STICKY": 1, "FAULT_PATH": rig.root}
    rig.save(job, "--force", "--io", "sync", prefix=limited, fault=broken, code=5).says("recover")
    assert rig.ckpt("status", "--pid", job.pid)["state"] == "interrupted"
    # The disk is still failing, so the rest has to go to another.
    elsewhere = tempfile.mkdtemp(dir="/var/tmp")
    rig.callback(os.rmdir, elsewhere)
    broken["FAULT_AT"] = "write:1"
    rig.ckpt("recover", "--pid", job.pid, "--spool", elsewhere, prefix=limited, fault=broken)
    rig.assert_unharmed(job)
    assert "ckpt-test" in Path(f"/proc/{job.pid}/cgroup").read_text()


def test_cycles_go_through_a_link_of_ours_but_not_another_users(rig):
    job = rig.job()
    link = rig.path("link")
    link.symlink_to("state/")
    for _ in range(2):
        rig.ckpt("suspend", "--pid", job.pid, "--to", link)
        assert (rig.path("state") / "manifest.json").exists()
        rig.ckpt("resume", "--pid", job.pid)
    os.chown(link, 1234, 0, follow_symlinks=False)
    rig.ckpt("suspend", "--pid", job.pid, "--to", link, code=3).says("not a directory")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("remedy", ["resume", "recover"])
def test_pid_namespaces_that_share_a_state_directory_leave_each_other_alone(rig, remedy):
    job = rig.job()
    killed = {"fault": {"FAULT": "both", "FAULT_AT": "pwrite:3"}, "code": None}
    suspend = ["suspend", "--pid", job.pid, "--to", rig.path(), "--io", "sync"]
    rig.ckpt(*suspend, **killed if remedy == "recover" else {})
    # It has that same PID, and ends with its namespace.
    same_pid = f"echo {job.pid - 1} >/proc/sys/kernel/ns_last_pid"
    twin = f'{same_pid}; setsid sleep 60 </dev/null >/dev/null 2>&1 & "$@"'
    elsewhere = ["unshare", "--pid", "--mount-proc", "--kill-child", "bash", "-c", twin, "-"]
    rig.save(job, to=rig.path("twin"), prefix=elsewhere)
    assert rig.ckpt("status", "--pid", job.pid)["state"] in ("suspended", "interrupted")
    rig.ckpt(remedy, "--pid", job.pid)
    rig.assert_unharmed(job)
