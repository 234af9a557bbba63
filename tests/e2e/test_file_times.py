"""A store through a mapping need not change a file's times, and must be noticed all the same."""

import mmap
import os
import subprocess
import threading
import time

import pytest

from harness import wait_until

pytestmark = pytest.mark.job_size("small")

OLD, NEW = b"old", b"new"


@pytest.fixture(params=["disk", "tmpfs", "overlay on disk", "overlay on tmpfs"])
def path(request, rig, mount):
    top = rig.path("run") if request.param.endswith("disk") else mount("200M")
    top.mkdir(exist_ok=True)
    if request.param.startswith("overlay"):
        for name in ("lower", "upper", "work", "all"):
            (top / name).mkdir()
        layers = f"lowerdir={top}/lower,upperdir={top}/upper,workdir={top}/work"
        top /= "all"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "none", top], check=True)
        rig.callback(subprocess.run, ["umount", "--lazy", top], check=True)
    return top / "table"


def mapped(rig, path, size=1 << 20):
    """Its middle is OLD, in a dirty page, which takes further stores without a fault."""
    path.write_bytes(os.urandom(size))
    with path.open("r+b") as file:
        mapping = rig.enter_context(mmap.mmap(file.fileno(), 0))
    store(mapping, OLD)
    time.sleep(0.05)  # until its time is in the past
    return mapping


def store(mapping, word):
    mapping[len(mapping) // 2 : len(mapping) // 2 + len(word)] = word


def middle_of(path):
    content = path.read_bytes()
    return content[len(content) // 2 :][: len(OLD)]


def test_a_store_just_before_the_pause_is_in_the_snapshot(rig, path):
    mapping, job = mapped(rig, path), rig.job(gpu=0)
    asked, done = rig.path("asked"), rig.path("done")
    # CRIU starts once the files have been read ahead.
    wait = f"touch {asked}; until [[ -e {done} ]]; do sleep 0.01; done"
    criu = rig.wrap_criu(f'if [[ " $* " == *" dump "* ]]; then {wait}; fi')

    def store_when_asked():
        wait_until(asked.exists, "CRIU")
        store(mapping, NEW)
        mapping.close()
        done.touch()

    threading.Thread(target=store_when_asked, daemon=True).start()
    rig.stop(job, "--files", path, *criu)
    path.unlink()
    rig.restore()
    assert middle_of(path) == NEW


def test_a_store_after_the_save_makes_a_saved_file_differ(rig, path):
    mapping, job = mapped(rig, path), rig.job(gpu=0)
    rig.stop(job, "--files", path)
    store(mapping, NEW)
    mapping.close()
    assert rig.restore(code=3).ids[0] == "file-differs"
    rig.restore("--restore-files")
    assert middle_of(path) == OLD


def test_a_store_to_a_needed_file_is_refused_and_leaves_no_stale_digest(rig, path):
    # Bigger than what a pause reads of files whose times can be trusted.
    mapping, job = mapped(rig, path, 40 << 20), rig.python("holding", path)
    rig.save(job, to=rig.path("first"))
    store(mapping, NEW)
    rig.stop(job)
    assert rig.restore(source=rig.path("first"), code=3).ids[0] == "file-changed"
    rig.restore(env={"CKPT_CACHE_DIR": rig.path("another host's")})
    job.check()
