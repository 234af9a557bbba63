"""Promise: what `save --stop` lets wait in memory for the disk is bounded, and is never lost.

CKPT_FAULTS sets the number of seeded faults, and CKPT_SEED the first seed.
"""

import contextlib
import os
import random

import pytest

from harness import PATIENCE, descendants, name_of, wait_until
from rig import kill_at_once

pytestmark = pytest.mark.simulated

MIB = 1 << 20
# Half of it is for the buffer.
FLAGS = ["--stop", "--io", "sync", "--compress", "never", "--host-mem", "128M"]


def slow_disk(rig, seconds):
    return {"FAULT_SLOW_US": int(seconds * 10**6), "FAULT_PATH": rig.path("out")}


def buffered(rig):
    with contextlib.suppress(FileNotFoundError):
        return sum(pack.stat().st_blocks * 512 for pack in rig.spool.rglob("*.pack"))
    return 0


def encrypt(rig):
    rig.ckpt("keygen", rig.path("data-key"))
    rig.env["CKPT_ENCRYPT_KEY"] = rig.path("data-key")


def start_save(rig, job, fault):
    saving = rig.spawn("save", "--pid", job.pid, "--to", rig.path("out/snap"), *FLAGS, fault=fault)
    rig.callback(saving.kill)
    return saving


@pytest.mark.parametrize("encrypted", [False, True])
def test_the_buffer_fills_no_further_than_its_limit_and_all_reaches_the_disk(rig, encrypted):
    if encrypted:
        encrypt(rig)
    job = rig.job(gpu="160M")
    saving, sizes = start_save(rig, job, slow_disk(rig, 0.3)), []
    wait_until(lambda: sizes.append(buffered(rig)) or saving.poll() is not None, "the save", 120)
    assert saving.returncode == 0, saving.communicate()
    assert 0 < max(sizes) <= 64 * MIB
    job.reap()
    rig.restore(source=rig.path("out/snap"))
    rig.assert_unharmed(job)


@pytest.mark.parametrize(("tracked", "encrypted"), [(False, False), (True, False), (False, True)])
def test_recover_finds_what_was_only_in_the_buffer(rig, tracked, encrypted):
    if encrypted:
        encrypt(rig)
    job = rig.job(tracked, gpu="240M")
    saving = start_save(rig, job, slow_disk(rig, PATIENCE))
    wait_until(lambda: buffered(rig) > 8 * MIB, "the buffer to fill")
    kill_at_once([pid for pid in descendants(saving.pid) if name_of(pid).startswith("ckpt")])
    saving.communicate()
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)


def test_seeded_faults_while_the_buffer_is_in_use(rig):
    job = rig.job(gpu="160M")
    first = int(os.environ.get("CKPT_SEED", 1))
    for seed in range(first, first + int(os.environ.get("CKPT_FAULTS", 4))):
        fault = slow_disk(rig, 0.3) | {
            "FAULT": ["worker", "ENOSPC", "TERM", "EIO"][seed % 4],
            "FAULT_AT": f"pwrite:{random.Random(seed).randrange(20, 60)}",
            "FAULT_STICKY": 1,
        }
        saving = start_save(rig, job, fault)
        errors = saving.communicate(timeout=120)[1]
        assert saving.returncode == 1, f"CKPT_SEED={seed}: {errors}"
        rig.assert_unharmed(job)
