"""PyTorch jobs go on as if nothing had happened. Without a GPU they run on the CPU."""

import importlib.util
import urllib.request

import pytest

from harness import descendants, script
from rig import CKPT, REAL_GPU, TRACK
from steps import assert_same_as_uninterrupted, go_on

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def start(rig, kind, prefix=()):
    return rig.start([*prefix, *script("torch_jobs", kind)])


@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
@pytest.mark.parametrize("kind", ["train", "distributed"])
@pytest.mark.long
def test_training_goes_on_with_the_same_losses(rig, kind, tracked):
    job = start(rig, kind, TRACK if tracked else [CKPT, "run", "--"] * (kind == "distributed"))
    go_on(job)
    for flags in ([], ["--to", rig.path()]) if tracked and REAL_GPU else ():
        assert rig.ckpt("suspend", "--pid", job.pid, *flags)["engine"] == "device"
        rig.ckpt("resume", "--pid", job.pid)
        go_on(job)
    rig.save(job)
    for _ in range(3):
        go_on(job)
        rig.stop(job, "--force")
        job = rig.adopt(rig.restore()["pid"], job.log)
    go_on(job)
    assert [int(row[2]) for row in job.lines("step")][:200] == list(range(1, 201))
    assert_same_as_uninterrupted(lambda: start(rig, kind), job)


@pytest.mark.long
def test_tracked_training_survives_a_recover_a_parent_a_clone_and_a_migration(rig):
    job = start(rig, "train", TRACK)
    go_on(job)
    rig.save(job, to=rig.path("parent"))
    killed = {"FAULT": "both", "FAULT_AT": "pwrite:1"}
    assert rig.save(job, "--io", "sync", fault=killed, code=None).code == -9
    rig.ckpt("recover", "--pid", job.pid)
    go_on(job)
    rig.save(job, "--parent", rig.path("parent"))
    clone = rig.restore_copy(job, "--clone", processes=1)
    go_on(clone)

    log = rig.new_log()
    target = ["--to", rig.serve("--allow-restore").url(), "--clone", "--stdout", log]
    job.note_tree()
    moved = rig.adopt(rig.ckpt("migrate", "--pid", job.pid, *target)["pid"], log)
    go_on(moved)
    assert_same_as_uninterrupted(lambda: start(rig, "train"), job, clone, moved)


@pytest.mark.long
def test_two_clones_of_a_training_job_compute_the_same(rig):
    job = start(rig, "train")
    go_on(job)
    rig.save(job)
    clones = [rig.restore_copy(job, "--clone", processes=1) for _ in range(2)]
    for clone in clones:
        go_on(clone)
    assert_same_as_uninterrupted(lambda: start(rig, "train"), job, *clones)


def test_a_server_with_an_engine_process_gives_the_same_answers(rig):
    job = start(rig, "serve")
    port = job.lines("ready")[0][2]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers():
        return [direct.open(f"http://127.0.0.1:{port}/{n}", timeout=30).read() for n in range(5)]

    expected = answers()
    processes = len(descendants(job.pid))
    rig.stop(job)
    for _ in range(2):
        job = rig.adopt(rig.restore()["pid"], job.log, processes)
        assert answers() == expected
        job.end()
