"""A job comes back under other PIDs, on other GPUs, in containers and under supervisors."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness import descendants, process_state, wait_until
from rig import CKPT

pytestmark = pytest.mark.job_size("small")


def namespace_of(pid, kind):
    return os.readlink(f"/proc/{pid}/ns/{kind}")


def take_pid(rig, pid):
    last = Path("/proc/sys/kernel/ns_last_pid")
    before = last.read_text()
    try:
        for _ in range(20):
            last.write_text(str(pid - 1))
            squatter = subprocess.Popen(["sleep", "600"])
            rig.callback(squatter.wait)
            rig.callback(squatter.kill)
            if squatter.pid == pid:
                return squatter
    finally:
        # Otherwise the next processes of the host would take the job's other PIDs.
        last.write_text(before)
    return pytest.skip("cannot choose a PID")


@pytest.mark.alone
def test_taken_pids_give_a_namespace_from_which_the_job_can_be_saved_again(rig):
    job = rig.job(children=2)
    rig.stop(job)
    job.pids, taken = [], job.pids
    squatter = take_pid(rig, taken[1])
    for _ in range(2):
        copy = rig.restore_copy(job, processes=3)
        assert namespace_of(copy.pid, "pid") != namespace_of("self", "pid")
        assert namespace_of(copy.pid, "net") == namespace_of("self", "net")
        rig.ckpt("suspend", "--pid", copy.pid, "--to", rig.path("state"))
        rig.ckpt("resume", "--pid", copy.pid)
        copy.check()
        assert {int(row[0]) for row in copy.lines("check")} == set(taken)
        rig.stop(copy, "--force")
    assert squatter.poll() is None
    squatter.kill()
    squatter.wait()
    rig.assert_tidy()
    assert set(rig.restore_copy(job, processes=3).pids) == set(taken)


@pytest.mark.alone
def test_a_pid_that_is_taken_during_the_restore_is_named_as_the_cause(rig):
    job = rig.job(gpu=0)
    rig.stop(job)
    take_it = f"""
        while [[ $1 == restore && ! -e /proc/{job.pid} ]]; do
          echo {job.pid - 1} >/proc/sys/kernel/ns_last_pid
          sleep 600 >/dev/null 2>&1 &
        done"""
    rig.restore(*rig.wrap_criu(take_it), code=1).says("took one of the job's PIDs", "again")
    rig.restore_copy(job).check()


def test_two_clones_run_beside_the_original(rig):
    job = rig.job()
    rig.save(job)
    copies = [job, rig.restore_copy(job, "--clone"), rig.restore_copy(job, "--clone")]
    assert len({namespace_of(copy.pid, "net") for copy in copies}) == 3
    for copy in copies:
        copy.check()
    for copy in copies[1:]:
        copy.end()
    rig.assert_unharmed(job)


def test_netns_joins_a_network_and_the_job_is_saved_from_there(rig):
    job = rig.job()
    rig.save(job)
    rig.restore("--netns", job.log, code=3).says("not a network namespace")
    holder = rig.start(["unshare", "--net", *rig.sample_command(gpu=0)])
    network = f"/proc/{holder.pid}/ns/net"
    rig.restore("--netns", network, code=3).says("loopback")
    subprocess.run(["nsenter", f"--net={network}", "ip", "link", "set", "lo", "up"], check=True)
    copy = rig.restore_copy(job, "--netns", network)
    assert namespace_of(copy.pid, "net") == namespace_of(holder.pid, "net")
    rig.save(copy, "--force")
    copy.check()


@pytest.mark.parametrize("clone", [False, True])
def test_a_supervisor_hears_ready_after_the_canary_and_gets_the_jobs_status(rig, clone):
    job = rig.job()
    rig.stop(job)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        supervisor.bind(str(rig.spool / "notify"))
        supervisor.settimeout(30)
        waiting = rig.spawn(
            *("restore", "--from", rig.path(), "--wait", "--pidfile", rig.path("pid")),
            *("--after", f"{CKPT} status --pid $CKPT_PID >{rig.path('canary')}"),
            *["--clone"] * clone,
            env={"NOTIFY_SOCKET": rig.spool / "notify"},
        )
        rig.callback(waiting.terminate)
        assert supervisor.recv(100) == b"READY=1\n"
    pid = int(rig.path("pid").read_text())
    assert f"Job {pid} is running" in rig.path("canary").read_text()
    waiting.send_signal(signal.SIGTERM)
    assert waiting.wait(60) == 128 + signal.SIGTERM
    assert process_state(pid) == ""


def test_a_restored_job_joins_the_callers_cgroup(rig):
    caller = rig.limit_memory(1 << 30)
    job = rig.job()
    rig.stop(job)
    rig.restore(prefix=caller)
    assert "ckpt-test-" in Path(f"/proc/{job.pid}/cgroup").read_text()


CONTAINER = ["unshare", "--pid", "--mount", "--net", "--fork", "--mount-proc", "--kill-child"]


@pytest.mark.parametrize("to_disk", [False, True])
def test_a_job_in_a_container_is_suspended_from_the_host_but_not_saved(rig, to_disk):
    outer = rig.start([*CONTAINER, *rig.sample_command()], ready=0)
    wait_until(lambda: outer.lines("ready"), "the job")
    job = rig.adopt(descendants(outer.pid)[1], outer.log)
    rig.save(job, code=3).says("container", "nsenter")
    suspended = rig.ckpt("suspend", "--pid", job.pid, *["--to", rig.path()] * to_disk)
    assert suspended["engine"] == "stream"
    rig.ckpt("resume", "--pid", job.pid)
    job.check()


def test_inside_a_container_a_job_whose_session_began_outside_is_saved(rig):
    script = f"""
        ip link set lo up
        "$@" >{rig.path("log")} 2>&1 </dev/null & job=$!
        until [ "$(grep -c ready {rig.path("log")})" = 2 ]; do sleep 0.05; done
        {CKPT} check --pid 1 2>&1 | grep -q "first process" || exit 10
        {CKPT} save --pid $job --to {rig.path()} --stop || exit 11
        wait; {CKPT} restore --from {rig.path()} && kill -USR1 $job || exit 12
        until grep -q check {rig.path("log")}; do sleep 0.05; done
    """
    command = [*CONTAINER, "sh", "-c", script, "-", *map(str, rig.sample_command(children=1))]
    env = rig.env | {"CKPT_STATE_DIR": str(rig.path("state"))}
    subprocess.run(command, env=env, check=True, timeout=60)
    assert "check passed" in rig.path("log").read_text()


def test_the_documented_capabilities_are_enough_and_a_missing_one_is_named(rig):
    dockers = "chown dac_override fowner fsetid kill setgid setuid setpcap net_bind_service net_raw"
    dockers += " sys_chroot mknod audit_write setfcap"

    def with_only(added):
        return ["setpriv", "--bounding-set=-all,+" + ",+".join(f"{dockers} {added}".split())]

    enough = with_only("sys_admin sys_ptrace net_admin sys_time")
    job = rig.start([*enough, *rig.sample_command()])
    rig.stop(job, prefix=enough)
    rig.restore(prefix=with_only("sys_admin sys_ptrace net_admin"), code=3).says("SYS_TIME")
    rig.restore(prefix=enough)
    job.check()


def gpus_in_use(rig):
    """The self-test's process may have left its file."""
    names = (file.name.split("-") for file in rig.gpu.glob("dev/*-vram-*"))
    return sorted(int(name[2]) for name in names if os.path.exists(f"/proc/{name[-1]}"))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("controls", "flags", "env", "expected"),
    [
        ({}, [], {}, [0, 2]),
        ({"first-uuid": 50}, [], {}, [0, 1]),
        ({"first-uuid": 50, "count": 6, "occupied": 1 << 40}, [], {}, [1, 2]),
        ({"occupied-2": 1 << 40}, [], {}, [0, 1]),
        ({}, ["--gpu", "3,GPU-00000000-0000-0000-0000-000000000002"], {}, [1, 3]),
        ({}, [], {"CUDA_VISIBLE_DEVICES": "2,3"}, [2, 3]),
    ],
)
def test_a_job_moves_to_other_gpus_with_a_complete_map(rig, controls, flags, env, expected):
    rig.set("count", 4)
    job = rig.python("on_gpus", 0, 2, ready=2)
    rig.stop(job)
    for control, value in controls.items():
        rig.set(control, value)
    rig.restore(*flags, env=env)
    assert gpus_in_use(rig) == expected
    rig.save(job, "--force")
    assert gpus_in_use(rig) == expected
    job.check()


@pytest.mark.simulated
def test_ranks_that_move_keep_their_order_whatever_they_need(rig):
    rig.set("count", 2)
    job = rig.python("needier_on_each_gpu", ready=2)
    rig.stop(job)
    rig.set("first-uuid", 50)
    rig.restore()
    for number, pid in enumerate(sorted(job.pids)):
        assert list(rig.gpu.glob(f"dev/nvidia-vram-{number}-*-{pid}"))


@pytest.mark.simulated
def test_an_impossible_map_is_refused_and_resume_moves_only_when_told(rig):
    rig.set("count", 3)
    job = rig.python("on_gpus", 1)
    rig.save(job)
    rig.ckpt("suspend", "--pid", job.pid)
    rig.set("occupied-1", 1 << 40)
    rig.ckpt("resume", "--pid", job.pid, code=3).says("GPU memory free")
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "7", code=3).says("--gpu 7")
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "0,2", code=3).says("uses 1")
    rig.ckpt("resume", "--pid", job.pid, "--gpu", "2")
    assert gpus_in_use(rig) == [2]
    job.check()
    job.end()
    rig.set("count", 1)
    rig.restore(code=3).says("each of the 3 GPUs")


def test_a_pid_that_still_names_a_session_counts_as_taken(rig):
    script = f'(sleep 600 & echo $! >{rig.path("helper")}); exec "$@"'
    job = rig.start(["sh", "-c", script, "-", *rig.sample_command(gpu=0)])
    rig.adopt(int(rig.path("helper").read_text()), job.log)
    rig.save(job, "--stop", "--allow", "stray-helpr", code=3).says('ignores "stray-helpr"')
    rig.stop(job, "--allow", "stray-helper")
    rig.restore_copy(job).check()


def test_a_signal_during_the_canary_reaches_the_job(rig):
    rig.stop(rig.job(gpu=0))
    canary = f"touch {rig.path('canary')}; sleep 600"
    waiting = rig.spawn("restore", "--from", rig.path(), "--wait", "--after", canary)
    wait_until(rig.path("canary").exists, "the canary")
    waiting.terminate()
    assert waiting.wait(60) == 128 + signal.SIGTERM
