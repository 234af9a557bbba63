"""Promise: a job comes back within the memory that it had, and no two copies draw the same keys.

CKPT_FAMILIES=N tries that many random families of processes, and not two.
"""

import os
import resource
import shutil
import ssl
import sys
from pathlib import Path

import pytest

from harness import descendants, number_in, script
from memory_jobs import MIB, SHARED

PROGRAM = script("memory_jobs")


def memory_of(pid):
    """Of the process and its descendants, with each page counted once."""
    return sum(
        1024 * number_in(f"/proc/{one}/smaps_rollup", "Pss_Anon") for one in descendants(pid)
    )


@pytest.mark.parametrize(
    "way", ["allocated", "scattered", "freed", "shrunk", "replaced", "overwritten", "grandchildren"]
)
def test_forked_workers_are_saved_once_and_share_their_memory_again(rig, way, record_property):
    processes = 11 if way == "grandchildren" else 9
    limited = rig.limit_memory(SHARED + 160 * MIB)
    job = rig.start([*limited, *PROGRAM, "workers", way], ready=processes)
    before = memory_of(job.pid)
    saved = rig.stop(job)
    rig.restore(prefix=limited)
    after = memory_of(job.pid)
    record_property(
        "MiB before, stored, after", [n // MIB for n in (before, saved["stored_bytes"], after)]
    )
    assert after < 1.2 * before
    assert saved["stored_bytes"] < 1.2 * before
    job.check()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CKPT_FAMILIES", "2"))))
def test_each_of_a_tangled_family_gets_its_own_bytes_and_protections(rig, seed):
    job = rig.start([*PROGRAM, "tangled", seed], ready=12)
    for name in ("first", "second"):
        rig.stop(job, to=rig.path(name))
        rig.restore(source=rig.path(name))
        job.check()


def test_an_encrypted_increment_and_its_copy_keep_what_workers_share(rig):
    rig.ckpt("keygen", rig.path("key"))
    rig.env["CKPT_ENCRYPT_KEY"] = str(rig.path("key"))
    job = rig.start([*PROGRAM, "workers", "scattered"], ready=9)
    before = memory_of(job.pid)
    rig.save(job, to=rig.path("first"))
    rig.stop(job, "--parent", rig.path("first"), to=rig.path("second"))
    rig.ckpt("copy", rig.path("second"), rig.path())
    rig.restore()
    assert memory_of(job.pid) < 1.2 * before
    job.check()


def test_the_workers_of_a_clone_share_their_memory_too(rig):
    job = rig.start([*PROGRAM, "workers", "freed"], ready=9)
    before = memory_of(job.pid)
    rig.save(job)
    assert memory_of(rig.restore_copy(job, "--clone").pid) < 1.2 * before


def test_migrating_workers_share_their_memory_on_both_hosts(rig):
    # Reading a page in the usual way gives its process a copy, and those would not fit.
    job = rig.start([*rig.limit_memory(3 * SHARED), *PROGRAM, "workers", "allocated"], ready=9)
    before = memory_of(job.pid)
    server = rig.serve("--allow-restore")
    moved = rig.ckpt("migrate", "--pid", job.pid, "--to", server.url(), "--precopy")
    survivor = rig.adopt(moved["pid"], job.log, 9)
    assert len(survivor.pids) == 9
    assert memory_of(survivor.pid) < 1.2 * before
    survivor.check()


def test_workers_that_would_outgrow_their_limit_are_not_ended(rig):
    subreaper = (
        "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execvp('sh', sys.argv[1:])"
    )
    shell = [sys.executable, "-c", subreaper, "sh", "-c", '"$@"; exec sleep 600', "-"]
    job = rig.start([*rig.limit_memory(SHARED + 256 * MIB), *shell, *PROGRAM, "orphans"], ready=8)
    assert rig.save(job, "--stop", code=1).says("could not share").ids == ["no-memory"]
    assert not rig.path().exists()
    rig.memory_limit.write_text(str(16 * SHARED))
    rig.stop(job)


def test_reserved_addresses_beyond_the_hosts_memory_cost_nothing(rig):
    job = rig.start([*PROGRAM, "reservations", rig.root], ready=2)
    assert rig.stop(job)["stored_bytes"] < 64 * MIB
    rig.restore()
    assert memory_of(job.pid) < 64 * MIB
    job.check()


def test_a_limit_on_addresses_that_leaves_criu_no_room_is_refused_beforehand(rig):
    job = rig.start([*PROGRAM, "cramped"])
    rig.ckpt("check", "--pid", job.pid, code=3).says("prlimit")
    resource.prlimit(job.pid, resource.RLIMIT_AS, (65 << 30, resource.RLIM_INFINITY))
    rig.stop(job)


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="needs a kernel with NUMA")
def test_the_numa_policy_of_an_area_comes_back(rig):
    job = rig.start([*PROGRAM, "bound"])
    rig.stop(job)
    rig.restore()
    job.check()


def test_no_two_copies_draw_the_same_keys(rig):
    maps = Path("/proc/self/maps").read_text().split()
    assert ssl.OPENSSL_VERSION_INFO >= (1, 1, 1)
    other = shutil.copy(next(word for word in maps if "/libcrypto" in word), rig.path("own.so"))
    job = rig.start([*PROGRAM, "keys", other], ready=2)
    rig.save(job)
    copies = [job, rig.restore_copy(job, "--clone"), rig.restore_copy(job, "--clone")]
    job.check()
    job.end()
    copies.append(rig.restore_copy(job))
    for copy in copies[1:]:
        copy.check()
    keys = [key for copy in copies for row in copy.lines("keys") for key in row[2:]]
    assert len(set(keys)) == len(keys) == 4 * 8
    assert [{row[2] for row in copy.lines("flag")} for copy in copies] == [{"1"}] + 3 * [{"0"}]
