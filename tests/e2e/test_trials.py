"""Promise: unless it is told otherwise, ckpt ends no job whose snapshot it has not tried."""

import os
import signal
import subprocess
import sys

import pytest

from harness import wait_until
from rig import CKPT, REAL_GPU
from test_containers import JOB, WRITER, Container
from test_kernel_state import broken_criu

pytestmark = pytest.mark.job_size("small")

with_mocked_mounts = pytest.mark.skipif(REAL_GPU, reason="mocks the driver's mounts")


def without(capability):
    return ["setpriv", f"--bounding-set=-{capability}"]


def test_a_trial_is_made_without_the_right_to_set_clocks(rig):
    job = rig.job(gpu=0)
    # The second time, it is in the time namespace of its restore.
    for name in ("first", "second"):
        options = {"prefix": without("sys_time"), "to": rig.path(name)}
        rig.save(job, "--stop", *broken_criu(rig, "exit 1"), code=1, **options).says(
            "trial restore"
        )
        assert rig.stop(job, **options).ids == []
        rig.restore(source=rig.path(name))
        job.check()


def test_where_no_trial_can_be_made_the_job_is_ended_only_on_demand(rig):
    job = rig.job(gpu=0)
    weak = {"prefix": without("net_admin")}
    for series in ([], ["--every", "1h"]):
        assert "no-trial" in rig.save(job, "--stop", *series, code=3, **weak).says("--no-trial").ids
    assert "no-trial" in rig.ckpt("check", "--pid", job.pid, code=3, **weak).ids
    rig.assert_unharmed(job)
    rig.save(job, to=rig.path("plain"), **weak)
    rig.stop(job, "--no-trial", **weak)
    rig.restore()
    job.check()


def test_no_job_is_ended_in_a_user_namespace(rig):
    script = """ip link set lo up; setsid sleep 600 </dev/null >/dev/null 2>&1 &
        sleep 0.2; "$0" save --pid $! --to "$1" --stop; status=$?; kill $! && exit $status"""
    ended = subprocess.run(
        ["unshare", "-Urpfn", "--mount-proc", "sh", "-c", script, CKPT, rig.path()],
        env=rig.environment({}, None),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert ended.returncode == 3 and "--no-trial" in ended.stderr


HOLDER = (
    "mkfifo /tmp/fifo; echo gone >/tmp/ghost; echo kept >/volume/file;"
    "exec 5<>/tmp/fifo 6<>/tmp/ghost 7<>/volume/file 8>/dev/own; rm /tmp/ghost;" + WRITER
)


def holding_container(rig, image):
    container = Container(rig, image, "one", HOLDER)
    rig.path("volume").mkdir()
    container.bind(rig.path("volume"), "/volume")
    return container.start()


@with_mocked_mounts
def test_a_container_is_ended_only_if_its_trial_restore_works(rig, image):
    container = holding_container(rig, image)
    pid = container.pid
    save = ["save", "--pid", pid, "--to", rig.path(), "--stop"]
    rig.ckpt(*save, *broken_criu(rig, "exit 1"), code=1).says("trial restore")
    container.check()

    def traces():
        files = [*container.bundle.glob("upper/**/*"), *rig.path("volume").iterdir()]
        # The dump itself makes a directory in its /tmp for a moment.
        return {(str(file), file.is_dir() or file.lstat().st_ctime_ns) for file in files}

    before = traces()
    assert rig.ckpt(*save).ids == []
    os.waitpid(pid, 0)
    assert traces() == before
    logs = ["--stdout", container.log, "--stderr", container.log]
    container.check(rig.adopt(rig.restore(*logs)["pid"], container.log).pid)


@with_mocked_mounts
def test_runc_ends_a_container_only_if_its_trial_restore_works(rig, image):
    container = Container(rig, image, "one").start()
    broken = {"CKPT_CRIU": broken_criu(rig, "exit 1")[1]}
    checkpoint = ["checkpoint", "--image-path", rig.path(), "--work-path", rig.path("work")]
    container.runc(*checkpoint, container.id, env=broken, code=1)
    assert "trial restore" in rig.path("work/dump.log").read_text()
    container.check()
    container.runc(*checkpoint, container.id, env=broken | {"CKPT_NO_TRIAL": 1})
    assert container.state() == {}


WITH_A_KEY = """
import ctypes, os, sys
call, add_key, keyctl, session = ctypes.CDLL(None).syscall, 248, 250, ctypes.c_long(-3)
call(keyctl, 1, None)
key = call(add_key, b"user", b"operators-secret", b"x", 1, session)
assert call(keyctl, 5, key, 0x3F000000) == 0  # for its possessors alone
os.execv(sys.argv[1], sys.argv[1:])
"""


@with_mocked_mounts
def test_a_restored_container_cannot_use_the_keys_of_whoever_restored_it(rig, image):
    script = f"trap 'cat /proc/keys && echo listed' USR2; {JOB} & while :; do wait; done"
    container = Container(rig, image, "one", script)
    container.spec["linux"]["maskedPaths"].remove("/proc/keys")
    pid = container.start().pid
    rig.ckpt("save", "--pid", pid, "--to", rig.path(), "--stop")
    os.waitpid(pid, 0)
    logs = ["--stdout", container.log, "--stderr", container.log]
    pid = rig.restore(*logs, prefix=[sys.executable, "-c", WITH_A_KEY])["pid"]
    rig.adopt(pid, container.log)
    os.kill(pid, signal.SIGUSR2)
    wait_until(lambda: "listed" in container.log.read_text(), "the list of keys")
    assert "operators-secret" not in container.log.read_text()
