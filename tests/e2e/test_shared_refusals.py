"""Shared GPU memory that could not be brought back is refused before the job is touched."""

import pytest

from rig import BUILD, TRACK

pytestmark = pytest.mark.simulated

KERNEL_MODULE = {"LD_PRELOAD": BUILD / "sim/libkernel_module.so"}


def assert_refused(rig, pid, *phrases, flags=()):
    for command in (["check"], ["suspend"], ["save", "--to", rig.path()]):
        rig.ckpt(*command, "--pid", pid, *flags, env=KERNEL_MODULE, code=3).says(*phrases)
    assert "Lock" not in rig.driver_calls()


@pytest.mark.parametrize(
    ("way", "phrases"),
    [
        ("fabric", ["fabric handle", "NCCL_MNNVL_ENABLE=0"]),
        ("multicast", ["multicast", "NCCL_NVLS_ENABLE=0"]),
        ("dma_buffer", ["InfiniBand", "NCCL_IB_DISABLE=1"]),
        ("host_at_an_older_address", ["host memory", "NCCL_CUMEM_HOST_ENABLE=0"]),
    ],
)
def test_an_obstacle_is_named_for_as_long_as_it_exists(rig, way, phrases):
    job = rig.ranks(2, "descriptor", way)
    assert_refused(rig, job.pid, *phrases)
    job.check()
    rig.save(job, env=KERNEL_MODULE)
    rig.assert_unharmed(job)


def test_ipc_of_an_allocation_that_is_too_small_to_be_tracked(rig):
    job = rig.ranks(2, "descriptor", "small_ipc")
    assert_refused(rig, job.pid, "not tracked", "2 MiB")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("way", ["descriptor", "ipc", "host", "events"])
def test_one_rank_without_the_others(rig, way):
    job = rig.ranks(2, way)
    assert_refused(rig, job.pids[1], str(job.pid), "not part of the job", "torchrun")
    rig.assert_unharmed(job)


@pytest.mark.parametrize("engine", ["stream", "driver"])
def test_an_engine_that_cannot_share(rig, engine):
    job = rig.ranks(2, "ipc")
    assert_refused(rig, job.pid, "only the device engine", flags=["--engine", engine])
    rig.assert_unharmed(job)


def test_an_untracked_job_is_told_to_use_the_tracker(rig):
    job = rig.ranks(2, "descriptor", prefix=())
    assert_refused(rig, job.pid, "ckpt run --track")
    rig.assert_unharmed(job)


def test_infiniband(rig):
    script = """mount -t tmpfs tmpfs /dev && mkdir /dev/infiniband &&
        mknod /dev/infiniband/uverbs0 c 1 3 && exec 9</dev/infiniband/uverbs0 && exec "$@" """
    job = rig.ranks(2, "ipc", prefix=["unshare", "--mount", "sh", "-c", script, "-", *TRACK])
    assert_refused(rig, job.pid, "/dev/infiniband/uverbs0", "NCCL_IB_DISABLE=1")
    job.check()


@pytest.mark.parametrize("kind", [["ipc", "open"], ["ipc", "unopened"]], ids=str)
def test_from_driver_610_a_job_file_is_refused(rig, kind):
    rig.set("driver", "610.10")
    job = rig.python(*kind, ready=2, prefix=["env", f"CUDA_CHECKPOINT_JOB_FILE={rig.path('job')}"])
    assert_refused(rig, job.pid, "CUDA_CHECKPOINT_JOB_FILE")
    rig.assert_unharmed(job)


def test_an_earlier_driver_takes_no_notice_of_a_job_file(rig):
    job = rig.python("on_gpus", 0, prefix=["env", f"CUDA_CHECKPOINT_JOB_FILE={rig.path('job')}"])
    rig.save(job)
    rig.assert_unharmed(job)
