"""Promise: no limit on a job, and no trouble with a host's GPUs, makes a command cost the job."""

import sys
from pathlib import Path

import pytest

from harness import Job
from rig import TRACK
from test_cuda_checkpoint import alias

pytestmark = pytest.mark.simulated

MEMFD_CREATE, CLONE3, REBOOT = 319, 435, 169
HOG = """
import os, select, sys
victims, held = [os.pidfd_open(int(pid)) for pid in sys.argv[1:]], []
# On a busy host a killed process takes long to end, and the kernel would go on to the next. With
# this score, that is the hog: after a worker that asks to go first, and before a job that does not.
with open("/proc/self/oom_score_adj", "w") as score:
    score.write("400")
def is_killed(pid):
    return int(open(f"/proc/{pid}/status").read().split("ShdPnd:")[1].split()[0], 16) >> 8 & 1
while len(held) < 2000 and not select.select(victims, [], [], 0.003)[0]:
    if any(map(is_killed, sys.argv[1:])):
        select.select(victims, [], [], 60)
        break
    held.append(b"x" * (1 << 20))
"""


@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
def test_a_job_close_to_its_memory_limit_is_saved_from_outside_and_refused_inside(rig, tracked):
    limited = rig.limit_memory(2 << 30)
    job = rig.start([*limited, *TRACK * tracked, *rig.sample_command(gpu="300M", host="200M")])
    rig.leave_headroom(40 << 20)
    rig.save(job)
    job.check()
    rig.save(job, "--force", prefix=limited, code=3).says("RAM for its buffers")
    rig.ckpt("suspend", "--pid", job.pid, "--to", rig.path("state"))
    rig.ckpt("resume", "--pid", job.pid)
    rig.assert_unharmed(job)


@pytest.mark.out_of_memory
@pytest.mark.parametrize("victim", ["job", "worker"])
def test_a_restore_under_too_low_a_memory_limit_names_it(rig, victim):
    job = rig.job(host="900M")
    rig.stop(job)
    own, workers = (1000, 0) if victim == "job" else (0, 1000)
    criu = rig.wrap_criu(
        f"echo {own} >/proc/$$/oom_score_adj; echo {workers} >/proc/$PPID/oom_score_adj"
    )
    outcome = rig.restore(*criu, prefix=rig.limit_memory(700 << 20), code=1)
    outcome.says("lack of memory")
    # The kernel may take the worker too, before the dead job's memory is free.
    assert outcome.ids == ["worker-killed"] or (victim, outcome.ids) == ("job", ["no-memory"])
    job.reap()
    rig.restore()
    job.check()


def test_a_job_comes_back_under_a_limit_that_leaves_no_room_for_ckpt(rig):
    limited = rig.limit_memory(2 << 30)
    job = rig.start([*limited, *rig.sample_command(gpu=0, host="300M")])
    rig.leave_headroom(24 << 20)
    rig.stop(job)
    rig.restore(prefix=limited)
    assert "ckpt-test-" in Path(f"/proc/{job.pid}/cgroup").read_text()
    rig.assert_unharmed(job)


def hog_memory_during_the_dump(rig, job):
    """Flags for a CRIU that first takes memory until the worker or the job is killed."""
    hog = rig.path("hog.py")
    hog.write_text(HOG)
    return rig.wrap_criu(
        f'if [ "$1" = dump ]; then cat /proc/$$/oom_score_adj >{rig.path("score")}; '
        f"{sys.executable} {hog} $PPID {job.pid}; exit 1; fi"
    )


@pytest.mark.out_of_memory
@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
def test_when_memory_runs_out_in_a_save_the_worker_goes_and_not_the_job(rig, tracked):
    limited = rig.limit_memory(4 << 30)
    job = rig.start([*limited, *TRACK * tracked, *rig.sample_command(host="1200M")])
    rig.leave_headroom(900 << 20)
    outcome = rig.save(job, *hog_memory_during_the_dump(rig, job), prefix=limited, code=1)
    outcome.says("lack of memory")
    assert outcome.ids == ["worker-killed"]
    assert rig.path("score").read_text() == Path("/proc/self/oom_score_adj").read_text()
    rig.assert_unharmed(job)


@pytest.mark.out_of_memory
def test_a_job_that_is_killed_for_lack_of_memory_in_a_save_is_reported_so(rig):
    limited = rig.limit_memory(4 << 30)
    job = rig.start([*limited, *rig.sample_command(host="1200M")])
    Path(f"/proc/{job.pid}/oom_score_adj").write_text("1000")
    rig.leave_headroom(900 << 20)
    outcome = rig.save(job, *hog_memory_during_the_dump(rig, job), prefix=limited, code=6)
    outcome.says("has died, probably for lack of memory")


@pytest.mark.parametrize(
    ("call", "engine"), [(MEMFD_CREATE, "driver"), (CLONE3, "driver"), (REBOOT, "stream")]
)
def test_a_seccomp_filter_decides_the_engine(rig, call, engine):
    job = rig.holding("filtered", call)
    if engine == "driver":
        rig.save(job, "--engine", "stream", code=3).says("seccomp")
    assert rig.stop(job)["engine"] == engine
    rig.restore()
    job.check()


def test_where_nvml_hides_pids_a_job_needs_only_what_it_held(rig):
    rig.set("total", 900 << 20)
    rig.set("count", 2)
    rig.set("occupied", 500 << 20)
    rig.set("occupied-1", 800 << 20)
    rig.set("hide-processes")
    job = rig.job(gpu="60M", children=2)
    rig.save(job)
    rig.ckpt("suspend", "--pid", job.pid)
    rig.set("occupied", 750 << 20)
    rig.ckpt("resume", "--pid", job.pid, code=3).says("GPU memory free")
    rig.set("occupied", 500 << 20)
    rig.ckpt("resume", "--pid", job.pid)
    job.end()
    rig.restore()
    job.check()


@pytest.mark.parametrize("way_back", ["stand-in", "recover"])
def test_after_the_stand_in_a_process_needs_room_on_its_own_gpu_alone(rig, way_back):
    def come_back(succeeds):
        if way_back == "recover":
            rig.ckpt("recover", "--pid", job.pid, code=0 if succeeds else 5)
        else:
            alias(rig, job, "--toggle", code=0 if succeeds else 1)

    rig.set("count", 2)
    job = rig.job()
    alias(rig, job, "--toggle")
    rig.set("occupied", 16 << 30)
    come_back(False)
    rig.set("occupied", 0)
    rig.set("occupied-1", 16 << 30)
    come_back(True)
    rig.assert_unharmed(job)


def test_recover_is_told_when_nobody_noted_a_jobs_gpus(rig):
    rig.set("count", 2)
    job = rig.job()
    rig.ckpt("suspend", "--pid", job.pid)
    next(rig.state.glob("*.journal")).unlink()
    rig.set("occupied-1", 16 << 30)
    rig.ckpt("recover", "--pid", job.pid, code=5).says("--force")
    rig.ckpt("recover", "--pid", job.pid, "--force")
    rig.assert_unharmed(job)


def test_the_stand_in_takes_a_thread_for_its_process(rig):
    job = rig.job()
    thread = Job(int(alias(rig, job, "--get-restore-tid")), job.log)
    for state in ("checkpointed\n", "running\n"):
        alias(rig, thread, "--toggle")
        assert alias(rig, job, "--get-state") == state
    job.check()


@pytest.mark.parametrize(("control", "phrase"), [("broken", "does not answer"), ("mig", "MIG")])
def test_an_unusable_gpu_blocks_only_its_own_jobs(rig, control, phrase):
    rig.set("count", 2)
    first, second = rig.python("on_gpus", 0), rig.python("on_gpus", 1)
    rig.set(f"{control}-0")
    rig.ckpt("check", "--pid", first.pid, code=3).says(phrase)
    rig.stop(second)
    rig.restore("--gpu", 1)
    second.check()


@pytest.mark.parametrize("value", ["", "-1", "-1,0"])
def test_cuda_visible_devices_can_hide_every_gpu(rig, value):
    job = rig.job()
    rig.stop(job)
    rig.restore(env={"CUDA_VISIBLE_DEVICES": value}, code=3).says("CUDA_VISIBLE_DEVICES")


def test_a_profiler_is_named_when_the_driver_will_not_lock(rig):
    job = rig.job()
    rig.save(job)
    rig.set("fail-Lock", 801)
    rig.save(job, "--force", code=3).says("profiler")
    rig.assert_unharmed(job)


@pytest.mark.parametrize(("number", "state"), [(4, "checkpointing"), (5, "restoring")])
def test_a_process_in_a_state_of_driver_615_has_not_died(rig, number, state):
    job = rig.job()
    rig.set("state", number)
    assert alias(rig, job, "--get-state") == f"{state}\n"
    rig.save(job, code=3).says(state)
    rig.ckpt("recover", "--pid", job.pid, code=5).says(state)
    (rig.gpu / "state").unlink()
    job.check()
