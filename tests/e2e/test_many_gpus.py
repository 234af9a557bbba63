"""Ranks on 2 and 8 simulated GPUs."""

import collections
import json
import os
import struct

import pytest

from rig import TRACK

pytestmark = [pytest.mark.simulated, pytest.mark.parametrize("count", [2, 8])]

MIB = 1 << 20


def test_every_verb_keeps_the_ranks_access_to_each_other(rig, count):
    rig.set("count", count)
    job = rig.ranks(count, "descriptor", "ipc", "events", "collectives")
    assert rig.gpus_in_use() == set(range(count))
    rig.ckpt("suspend", "--pid", job.pid)
    assert rig.gpus_in_use() == set()
    rig.ckpt("resume", "--pid", job.pid)
    job.check()
    rig.save(job)
    job.check()
    rig.stop(job, "--force")
    rig.restore()
    rig.assert_unharmed(job)


def test_the_ranks_move_to_other_gpus(rig, count):
    rig.set("count", 8)
    job = rig.ranks(count, "descriptor", "ipc", "collectives")
    rig.stop(job)
    rig.restore("--gpu", ",".join(str(7 - number) for number in range(count)))
    assert rig.gpus_in_use() == set(range(8 - count, 8))
    for number, pid in enumerate(sorted(job.pids)):
        assert list(rig.gpu.glob(f"dev/nvidia-vram-{7 - number}-*{pid}"))
    rig.assert_unharmed(job)


def stored_device_memory(snapshot):
    """The size of the records that the streams of tracked memory point to, each counted once."""
    manifest = json.loads((snapshot / "manifest.json").read_text())
    index = (snapshot / manifest["index"]["name"]).read_bytes()
    records = {
        (pack, offset): size
        for stream, pack, size, offset in struct.iter_unpack("<I36xIIQ", index[16:])
        if size and manifest["streams"][stream]["kind"] == "device-memory"
    }
    return sum(records.values())


def test_weights_in_common_and_shared_memory_are_stored_once(rig, count):
    rig.set("count", count)
    rig.stop(job := rig.ranks(count, "weights", "abandoned"), "--compress", "never")
    assert stored_device_memory(rig.path()) / MIB == pytest.approx(16 + 4 * count, abs=1)
    rig.restore()
    job.check()


def test_each_gpus_transfers_run_on_its_numa_node(rig, count):
    cpus = sorted(os.sched_getaffinity(0))
    nodes = {0: cpus[0], 1: cpus[-1]}
    files = {f"node/node{node}/cpulist": cpu for node, cpu in nodes.items()}
    files |= {f"pci/0000:{gpu:02x}:00.0/numa_node": gpu % 2 for gpu in range(count)}
    for name, value in (files | {"node/online": "0-1"}).items():
        rig.path(name).parent.mkdir(parents=True, exist_ok=True)
        rig.path(name).write_text(f"{value}\n")
    script = """mount --bind "$0/node" /sys/devices/system/node &&
        mount --bind "$0/pci" /sys/bus/pci/devices && exec "$@" """
    two_nodes = ["unshare", "--mount", "sh", "-c", script, rig.root]

    rig.set("count", count)
    job = rig.ranks(count, "weights", prefix=TRACK)
    for flags in ([], ["--to", rig.path()]):
        rig.ckpt("suspend", "--pid", job.pid, *flags, prefix=two_nodes)
        rig.ckpt("resume", "--pid", job.pid, prefix=two_nodes)
    places = collections.defaultdict(set)
    for line in (rig.gpu / "places").read_text().splitlines():
        gpu, *used = map(int, line.split())
        places[gpu].update(used)
    assert places == {gpu: {nodes[gpu % 2]} for gpu in range(count)}
    job.check()
