"""Real frameworks under `ckpt run --track`, on a real GPU. Run with tools/test-gpu.sh."""

import importlib.util
import os
import shutil
import signal

import pytest

from harness import GIB, script, torch_job, wait_until, watching_memory
from rig import TRACK

pytestmark = pytest.mark.gpu

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
JOBS = {
    "reference": ("torch", torch_job("llama")),
    "expandable": (
        "torch",
        ["env", f"{ALLOCATOR}=expandable_segments:True", *torch_job("llama", "2")],
    ),
    "async": ("torch", ["env", f"{ALLOCATOR}=backend:cudaMallocAsync", *torch_job("eager")]),
    "compiled": ("torch", torch_job("compiled")),
    "jax": ("jax", script("array_job", "jax")),
    "cupy": ("cupy", script("array_job", "cupy")),
    "vllm": ("vllm", script("vllm_job")),
}


# JAX reserves most of the GPU, and vLLM measures what is free on it.
GREEDY = ("jax", "vllm")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.alone] * (kind in GREEDY)) for kind in JOBS]
)
def test_the_output_is_the_same_after_every_verb(rig, kind):
    module, command = JOBS[kind]
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    job = rig.start([*TRACK, *command])

    def on_job(verb, *flags, **options):
        outcome = rig.ckpt(verb, "--pid", job.pid, *flags, **options)
        assert outcome.code != 0 or outcome["engine"] == "device"
        return outcome

    for flags in (["--keep-buffer"], [], ["--to", rig.path()]):
        on_job("suspend", *flags)
        on_job("resume")
        job.check()

    on_job("save", "--to", rig.path("parent"))
    job.check()
    killed = {"FAULT": "both", "FAULT_AT": "pwrite:1"}
    on_job("save", "--to", rig.path(), "--io", "sync", fault=killed, code=None)
    rig.ckpt("recover", "--pid", job.pid)
    job.check()

    rig.stop(job, "--parent", rig.path("parent"))
    shutil.rmtree(rig.path("parent"))
    job = rig.adopt(rig.restore("--gpu", 0)["pid"], job.log)
    job.check()
    job.end()
    job = rig.restore_copy(job, "--clone")
    job.check()

    log = rig.new_log()
    logs = ["--stdout", log, "--stderr", log]
    job.note_tree()
    moved = on_job("migrate", "--to", rig.serve("--allow-restore").url(), "--clone", *logs)
    rig.adopt(moved["pid"], log).check()


@pytest.mark.alone
def test_a_full_gpu_refuses_a_resume(rig):
    job = rig.job(tracked=True, gpu="1G")
    rig.ckpt("suspend", "--pid", job.pid)
    hog = rig.python("fill_the_gpu")
    rig.ckpt("resume", "--pid", job.pid, code=3)
    hog.end()
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.parametrize(("flags", "gib"), [(["--host-mem", "512M"], 1), (["--stop"], 2)], ids=str)
@pytest.mark.alone
def test_a_save_to_disk_takes_bounded_host_memory(rig, flags, gib, record_property):
    job = rig.start([*TRACK, *torch_job("random", "12")])
    with watching_memory() as readings:
        rig.save(job, *flags, spool=False)
    record_property("extra MiB:", (max(readings) - readings[0]) >> 20)
    assert max(readings) - readings[0] < gib * GIB


@pytest.mark.alone
def test_a_neighbour_can_interrupt_a_long_kernel_after_every_verb(rig):
    job, neighbour = rig.python("spinning", 2, prefix=TRACK), rig.python("spinning", 0)

    def assert_preemptible():
        launches, checks = len(job.lines("spinning")), len(job.lines("check"))
        os.kill(job.pid, signal.SIGUSR1)
        wait_until(lambda: len(job.lines("spinning")) > launches, "the kernel to start")
        neighbour.check()
        assert len(job.lines("check")) == checks
        wait_until(lambda: len(job.lines("check")) > checks, "the kernel to end")
        assert job.lines("check")[-1][2] == "passed"

    for flags in ([], ["--engine", "stream"], ["--engine", "driver"]):
        rig.ckpt("suspend", "--pid", job.pid, *flags)
        rig.ckpt("resume", "--pid", job.pid)
        assert_preemptible()
    rig.save(job)
    assert_preemptible()
    rig.stop(job, "--force")
    rig.restore()
    assert_preemptible()
