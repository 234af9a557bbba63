"""Jobs are trees of processes, which use the GPU or only hold its devices."""

import os
import subprocess
from pathlib import Path

import pytest

from harness import descendants, wait_until
from rig import BUILD, CKPT, REAL_GPU, TRACK

pytestmark = pytest.mark.job_size("small")


def devices_of(pid):
    files = [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
    return [f for f in files + Path(f"/proc/{pid}/maps").read_text().split() if "/dev/nvidia" in f]


def test_workers_forked_after_cuda_lose_their_devices_and_no_others_do(rig):
    job = rig.python("forked_workers", ready=2)
    workers = set(descendants(job.pid)) - set(job.pids)
    assert [bool(devices_of(pid)) for pid in workers] == [True, True]
    rig.save(job)
    assert [pid for pid in descendants(job.pid) if devices_of(pid)] == job.pids
    job.check()
    rig.stop(job, "--force")
    rig.restore()
    rig.assert_unharmed(job)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("how", "command"), [("fork", "save"), ("exec", "save"), ("exec", "suspend")]
)
def test_a_process_that_starts_during_the_pause_is_seen(rig, how, command):
    job = rig.python("late", rig.path("trigger"), how)
    rig.set("busy")
    to = ["--to", rig.path()]
    pausing = rig.spawn(command, "--pid", job.pid, *to, "--engine", "stream")
    wait_until(lambda: "Lock" in rig.driver_calls(), "the lock to be asked for")
    rig.path("trigger").touch()
    job.wait_ready(2)
    (rig.gpu / "busy").unlink()
    errors = pausing.communicate(timeout=30)[1]
    if how == "fork":
        assert pausing.returncode == 0, errors
        job.end()
        rig.restore()
    else:
        assert pausing.returncode == 1
        assert f"process {job.pids[-1]} started to use CUDA" in errors
        assert "Checkpoint" not in rig.driver_calls()
    rig.assert_unharmed(job)


def test_a_helper_that_only_started_the_driver_is_saved(rig):
    job = rig.python("helper", "cuda", ready=2)
    rig.stop(job)
    rig.restore()
    job.check()


@pytest.mark.gpu
def test_a_helper_with_nvml_open_can_still_use_it(rig):
    job = rig.python("helper", "nvml", ready=2)
    rig.save(job)
    job.check()
    job.end()
    rig.restore()
    job.check()


@pytest.mark.simulated
def test_a_helper_with_nvml_open_is_named_and_keeps_it(rig):
    """Driver 580 checkpoints such a helper. The simulator stands for one that does not."""
    job = rig.python("helper", "nvml", ready=2)
    rig.save(job, code=3).says(f"process {job.pids[1]} has", "nvmlShutdown")
    assert "Lock" not in rig.driver_calls()
    assert devices_of(job.pids[1])


@pytest.mark.parametrize("command", ["save", "suspend"])
def test_shared_gpu_memory_is_refused_before_the_lock(rig, command):
    job = rig.python("ranks", f"/dev/shm/nccl-{rig.spool.name}", ready=2)
    rig.ckpt(command, "--pid", job.pid, "--to", rig.path(), code=3).says(
        "share GPU memory", "nccl-"
    )
    rig.ckpt(command, "--pid", job.pids[1], "--to", rig.path(), code=3).says(str(job.pid))
    assert "Lock" not in rig.driver_calls()


@pytest.mark.parametrize("how", ["open", "closed", "unopened"])
def test_a_process_that_has_opened_anothers_gpu_memory_is_refused(rig, how):
    job = rig.python("ipc", how, ready=2)
    env = {} if REAL_GPU else {"LD_PRELOAD": BUILD / "sim/libkernel_module.so"}
    if how == "open":
        for command in ("save", "suspend"):
            refused = rig.ckpt(command, "--pid", job.pid, "--to", rig.path(), env=env, code=3)
            refused.says(f"process {job.pids[1]} has opened 4.0", "IPC handles")
        alias = [BUILD / "libexec/ckpt/bin/cuda-checkpoint", "--toggle", "-p", str(job.pids[1])]
        assert subprocess.run(alias, env=rig.environment(env, None), check=False).returncode == 1
    else:
        rig.stop(job, env=env)
        rig.restore()
    rig.assert_unharmed(job)


def test_an_inherited_nvml_descriptor_is_no_sign_of_sharing(rig):
    job = rig.python("nvml_then_fork", ready=2)
    for command in ("suspend", "resume"):
        rig.ckpt(command, "--pid", job.pid)
    job.check()


@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
def test_a_cuda_process_that_was_forked_with_nvml_open_is_saved(rig, tracked):
    job = rig.python("worker_forked_with_nvml", ready=2, prefix=TRACK * tracked)
    rig.save(job)
    job.check()
    rig.stop(job, "--force")
    rig.restore()
    rig.assert_unharmed(job)


def test_io_uring_needs_ckpt_run(rig):
    rig.save(rig.python("io_uring"), code=3).says("io_uring", "ckpt run")
    job = rig.python("io_uring", prefix=[CKPT, "run", "--"])
    rig.stop(job)
    rig.restore()
    job.check()


@pytest.mark.unprivileged
def test_run_passes_its_words_on_and_names_a_missing_command():
    def run(*words):
        return subprocess.run([CKPT, "run", *words], capture_output=True, text=True, check=False)

    assert run("sh", "-c", 'echo "$0" "$1"', "--json", "--").stdout == "--json --\n"
    assert run("--", "no-such-program").returncode == 127
    assert run().returncode == run("--json", "true").returncode == 2


def test_hooks_get_the_pid_and_phase_and_a_failing_before_touches_nothing(rig):
    job = rig.job()
    hook = (
        f"echo $CKPT_COMMAND $CKPT_PHASE $CKPT_PID $CKPT_EXIT_CODE >>{rig.path('hooks')}; echo hi"
    )
    rig.save(job, "--before", "exit 9", "--after", hook, code=3).says("--before", "status 9")
    assert "Lock" not in rig.driver_calls()
    rig.save(job, "--before", hook, "--after", hook, to=job.log, code=3)
    rig.stop(job, "--before", hook)
    assert rig.restore("--after", f"{hook}; exit 4")["after_status"] == 4
    assert rig.path("hooks").read_text().splitlines() == [
        f"save before {job.pid}",
        f"save after {job.pid} 3",
        f"save before {job.pid}",
        f"restore after {job.pid} 0",
    ]
    job.check()


def test_a_job_that_leads_a_group_in_its_shells_session_survives(rig):
    shell = rig.start(["bash", "-c", 'set -m; "$@" & wait', "-", *rig.sample_command()])
    job = rig.adopt(shell.pids[1], shell.log)
    assert (os.getpgid(job.pid), os.getsid(job.pid)) == (job.pid, shell.pid)
    for _ in range(3):
        rig.stop(job, "--force")
        rig.restore()
        job.check()
