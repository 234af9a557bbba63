"""What only a real GPU can show. Run with tools/test-gpu.sh."""

import shutil
import subprocess
import sys
import time

import pytest

from harness import GIB, SUPPORT, Job, memory_in_use, script, torch_job, wait_until, watching_memory
from rig import TRACK

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def reference(tmp_path_factory, state_directory):
    job = Job(torch_job("llama"), tmp_path_factory.mktemp("reference") / "log")
    try:
        job.wait_ready().check()
        yield job
    finally:
        job.end()


def gpu_users():
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    return [int(pid) for pid in subprocess.check_output(query).split()]


@pytest.mark.parametrize("engine", ["auto", "driver"])
def test_reference_job_survives_stop_and_restore(rig, reference, engine):
    saved = rig.stop(reference, "--engine", engine)
    assert saved["engine"] == ("stream" if engine == "auto" else engine)
    assert reference.pid not in gpu_users()
    rig.restore()
    rig.assert_unharmed(reference)


@pytest.mark.parametrize("engine", ["stream", "driver"])
def test_reference_job_survives_plain_save(rig, reference, engine):
    rig.save(reference, "--engine", engine)
    rig.assert_unharmed(reference)
    reference.end()
    rig.restore()
    reference.check()


@pytest.mark.parametrize("place", ["ram", "disk"])
def test_reference_job_survives_suspend(rig, reference, place):
    rig.ckpt("suspend", "--pid", reference.pid, *["--to", rig.path()] * (place == "disk"))
    assert reference.pid not in gpu_users()
    rig.ckpt("resume", "--pid", reference.pid)
    rig.assert_unharmed(reference)


@pytest.mark.parametrize(
    ("victim", "at"), [("worker", "pwrite:1500"), ("both", "pwrite:1500"), ("both", "pread:1500")]
)
def test_kill_in_mid_transfer(rig, reference, victim, at):
    sync = ["--io", "sync"] * at.startswith("pread")  # otherwise the spool is mapped
    killed = rig.save(reference, *sync, fault={"FAULT": victim, "FAULT_AT": at}, code=None)
    assert killed.code == (1 if victim == "worker" else -9), killed.stderr
    rig.ckpt("recover", "--pid", reference.pid)
    assert not rig.path().exists()
    rig.assert_unharmed(reference)


def test_full_disk(rig, reference, mount):
    rig.save(reference, "--stop", to=mount("2G") / "snap", code=1).says("No space left")
    rig.assert_unharmed(reference)


@pytest.mark.alone
def test_full_gpu(rig, reference, record_property):
    needed = rig.ckpt("status", "--pid", reference.pid)["processes"][0]["gpu_bytes"]
    rig.ckpt("suspend", "--pid", reference.pid)
    # From too little room to enough. The first try that ckpt lets through must work.
    for extra in (-1024, 0, 8, 16, 24, 64, 1024):
        hog = rig.start(script("neighbour_job", needed + (extra << 20)))
        outcome = rig.ckpt("resume", "--pid", reference.pid, code=None)
        hog.end()
        if outcome.code != 3:
            break
    assert outcome.code == 0, outcome.stderr
    assert extra > -1024
    record_property("resumed with MiB to spare:", extra)
    rig.assert_unharmed(reference)


def test_managed_memory(rig):
    job = rig.job(managed=1)
    rig.save(job, "--stop", code=1).says("managed")
    rig.assert_unharmed(job)


def test_two_cuda_processes(rig):
    job = rig.job(gpu="512M", children=2)
    rig.stop(job)
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.alone
def test_forked_workers_do_not_keep_a_suspended_jobs_gpu_memory(rig):
    def used_mib():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, subprocess.check_output(query).split()))

    before = used_mib()
    job = rig.python("forked_workers", ready=2)
    assert used_mib() > before + 100
    rig.ckpt("suspend", "--pid", job.pid)
    assert used_mib() < before + 100
    rig.ckpt("resume", "--pid", job.pid)
    job.check()


@pytest.mark.parametrize("flags", [[], ["--precopy"]])
def test_a_job_migrates(rig, flags):
    server = rig.serve("--allow-restore")
    job = rig.job(gpu="512M", children=1)
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", server.url(), "--clone", *flags)
    assert not job.alive()
    rig.adopt(moved["pid"], job.log, 2).check()


@pytest.mark.parametrize("tracked", [False, True])
def test_reference_job_goes_through_a_bucket(rig, minio, tracked, record_property):
    bucket = f"gpu-{tracked}".lower()
    minio.make_bucket(bucket)
    rig.callback(shutil.rmtree, minio.directory / bucket)
    rig.ckpt("keygen", rig.path("key"))
    rig.env |= minio.env | {"CKPT_ENCRYPT_KEY": str(rig.path("key"))}
    job = rig.start([*TRACK * tracked, *torch_job("llama")])
    first, second = f"s3://{bucket}/first", f"s3://{bucket}/second"
    whole = rig.save(job, to=first)["sent_bytes"]
    job.check()
    added = rig.stop(job, "--parent", first, to=second)["sent_bytes"]
    record_property("share of the bytes uploaded again:", round(added / whole, 3))
    assert added < whole / 4
    rig.ckpt("delete", first)
    rig.restore(source=second)
    job.check()


def test_the_drivers_own_restore_works_or_waits(rig):
    job = rig.job(gpu="512M")
    script = "import sys, stock; stock.Stock(None).resume(int(sys.argv[1]))"
    command = [sys.executable, "-c", script, str(job.pid)]
    options = {"cwd": SUPPORT}
    rig.ckpt("suspend", "--pid", job.pid)
    subprocess.run(command, check=True, timeout=60, **options)
    job.check()
    rig.ckpt("resume", "--pid", job.pid)

    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path())
    with subprocess.Popen(command, **options) as other:
        time.sleep(2)
        waited = other.poll() is None
        rig.ckpt("recover", "--pid", job.pid)
    assert waited
    rig.assert_unharmed(job)


@pytest.mark.alone
@pytest.mark.parametrize(("flags", "most"), [([], 2 * GIB), (["--host-mem", "1G"], GIB)])
def test_32_gib_job_needs_a_fixed_amount_of_host_memory(rig, record_property, flags, most):
    if shutil.disk_usage(rig.root).free < 36 * GIB:
        pytest.skip("needs 36 GiB of disk")
    job = rig.start(torch_job("random", "32"))
    with watching_memory() as saving:
        rig.stop(job, *flags)
    with watching_memory() as restoring:
        rig.restore()
    wait_until(lambda: not rig.strays(), "ckpt to end")
    extra = [max(saving) - saving[0], max(restoring) - memory_in_use()]
    record_property("extra MiB to save, to restore:", [bytes >> 20 for bytes in extra])
    job.check()
    assert extra[0] <= most
    assert extra[1] <= GIB


def test_allocating_and_freeing_tensors_does_not_spoil_a_parent(rig, reference, record_property):
    rig.save(reference, to=rig.path("parent"))
    reference.change()
    saved = rig.stop(reference, "--parent", rig.path("parent"))
    shutil.rmtree(rig.path("parent"))
    rig.restore()
    reference.check()
    record_property("share of new bytes:", round(saved["own_bytes"] / saved["stored_bytes"], 3))
    assert saved["own_bytes"] < 0.1 * saved["stored_bytes"]
