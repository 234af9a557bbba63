"""A job cannot tell that it is tracked, other than by its environment."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from harness import script
from rig import BUILD, CKPT, TRACK

TRACKER = BUILD / "lib/ckpt/libckpt_tracker.so"

# Those of driver 580, so that the simulated one is held to them too.
ANSWERS = {
    "pointers": {
        "before a context": [0, 201],
        "range": [True, True],
        "context": True,
        "memory type": [0, 2],
        "start and size": [True, True],
        "several at once": True,
        "handle types": [0, 0],
        "buffer IDs": True,
        "set sync_memops": 0,
        "sync_memops": [0, 1],
        "retain a handle": 1,
        "allocate nothing": 1,
        "allocate too much": 2,
        "free the inside": 1,
        "free null": 0,
        "free, twice": [0, 1],
        "after the free": 1,
    },
    "captures": {
        "allocate in global": [900, 901],
        "free in global": [900, 901],
        "allocate in relaxed": [0, 0],
        "free in relaxed": [0, 0],
    },
    "handles": {
        "odd size": 1,
        "too much": 2,
        "create": 0,
        "properties": [0, [1, 0, 1, 0]],
        "export unasked": 1,
        "reserve": 0,
        "map": 0,
        "release": 0,
        "retain": 0,
        "unmap": 0,
        "map again": 0,
    },
    "reset": {"reset": 0, "freed": True, "on": 0},
}


def output(rig, *command, **env):
    words = [str(word) for word in command]
    return subprocess.check_output(words, env=rig.environment(env, None), text=True, timeout=60)


def answers(rig, prefix, topic):
    return json.loads(output(rig, *prefix, *script("driver_answers", topic)))


@pytest.mark.parametrize("topic", ANSWERS)
@pytest.mark.parametrize("prefix", [[], TRACK], ids=["untracked", "tracked"])
def test_the_driver_seems_to_give_the_same_answers(rig, prefix, topic):
    assert answers(rig, prefix, topic) == ANSWERS[topic]


@pytest.mark.simulated
def test_peer_access_covers_earlier_and_later_allocations(rig):
    rig.set("count", 2)
    assert answers(rig, TRACK, "peers") == {"enable": 0, "read": [0, 0]}


@pytest.mark.simulated
@pytest.mark.parametrize("prefix", [[], TRACK], ids=["untracked", "tracked"])
def test_plain_copies_between_gpus_need_no_peer_access(rig, prefix):
    rig.set("count", 2)
    assert answers(rig, prefix, "copies_between_gpus") == [[0] * 4, True]


@pytest.mark.parametrize(
    ("way", "binding"),
    [
        ("write_linked", "RTLD_DEEPBIND"),
        ("write_looked_up", "RTLD_DEEPBIND"),
        ("write_by_glibc", "RTLD_LOCAL"),
        pytest.param("write_newer", "RTLD_LOCAL", marks=pytest.mark.simulated),
    ],
)
def test_no_way_to_the_driver_gets_past_a_pause(rig, way, binding):
    job = rig.python("stray_calls", BUILD / "lib/libstray_calls.so", way, binding, prefix=TRACK)
    assert rig.save(job)["engine"] == "device"
    for verb in ("suspend", "resume"):
        rig.ckpt(verb, "--pid", job.pid)
    job.check()


@pytest.mark.simulated
def test_a_write_that_gets_past_even_a_short_pause_costs_only_the_save(rig):
    job = rig.python("on_gpus", 0, prefix=TRACK)
    rig.set("stray-write")
    rig.save(job, code=1).says("had changed while the job was paused")
    assert rig.ckpt("status", "--pid", job.pid)["state"] == "running"
    rig.assert_tidy(job)


@pytest.mark.simulated
def test_a_capture_ends_with_its_context(rig):
    rig.set("total", 256 << 20)
    assert answers(rig, TRACK, "reset_in_capture") == [[0] * 8, 0]


@pytest.mark.unprivileged
def test_it_comes_after_other_preloads_and_only_once(rig):
    show = ["sh", "-c", 'echo "$LD_PRELOAD"']
    found = output(rig, *TRACK, *TRACK, *show, LD_PRELOAD="libm.so.6 libdl.so.2")
    assert found == f"libm.so.6:libdl.so.2:{TRACKER.resolve()}\n"
    assert output(rig, CKPT, "run", "--", *show) == "\n"


@pytest.mark.unprivileged
def test_it_needs_nothing_but_libc():
    lines = subprocess.check_output(["readelf", "--dynamic", TRACKER], text=True).splitlines()
    needed = {line.split()[-1] for line in lines if "NEEDED" in line}
    assert needed - {"[ld-linux-x86-64.so.2]"} == {"[libc.so.6]"}


@pytest.mark.unprivileged
def test_without_a_driver_its_functions_cannot_be_found(rig):
    code = "import ctypes; print([hasattr(ctypes.CDLL(None), n) for n in ('cuInit', 'puts')])"
    assert output(rig, *TRACK, sys.executable, "-c", code) == "[False, True]\n"


@pytest.mark.simulated
def test_another_preload_still_finds_the_next_definition(rig):
    job = rig.start([*TRACK, *rig.sample_command()], env=rig.environment({}, {}))
    assert rig.stop(job)["engine"] == "device"
    rig.restore()
    job.check()


def copy_of_the_tree(rig, name):
    tree = rig.path(name)
    (tree / "bin").mkdir(parents=True)
    shutil.copy(CKPT, tree / "bin")
    shutil.copytree(BUILD / "lib/ckpt", tree / "lib/ckpt")
    return tree


def test_a_snapshot_does_not_need_the_trackers_file(rig):
    tree = copy_of_the_tree(rig, "old")
    job = rig.start([tree / "bin/ckpt", *TRACK[1:], *rig.sample_command()])
    rig.stop(job)
    shutil.rmtree(tree)
    assert rig.restore()["engine"] == "device"
    assert rig.save(job, to=rig.path("again"))["engine"] == "device"
    job.check()


@pytest.mark.unprivileged
@pytest.mark.parametrize(("name", "phrase"), [("with space", "no space"), ("partial", "Install")])
def test_a_tracker_that_cannot_be_preloaded_is_refused(rig, name, phrase):
    tree = copy_of_the_tree(rig, name)
    if name == "partial":
        os.unlink(tree / "lib/ckpt" / TRACKER.name)
    command = [tree / "bin/ckpt", *TRACK[1:], "true"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode, phrase in ended.stderr) == (3, True)
