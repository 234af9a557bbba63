"""Two ranks compute the same as if nothing had happened. Without a GPU they use Gloo on the CPU.

Two ranks on one GPU need NCCL 2.30 or later. If PyTorch's is older, name one in CKPT_NCCL.
"""

import importlib.util
import os
import random
import sys
import time

import pytest

from harness import SUPPORT
from rig import REAL_GPU, TRACK
from steps import assert_same_as_uninterrupted, go_on

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TORCHRUN = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone"]
if not REAL_GPU:
    # On Python 3.11, the torchrun of Debian's PyTorch 1.13 fails on its own defaults for these.
    TORCHRUN += ["--redirects=0:2", "--tee=0:2"]
ON_ONE_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": 1,
    "NCCL_MAX_CTAS": 4,
    "LD_PRELOAD": os.environ.get("CKPT_NCCL", ""),
}


def start(rig, kind, prefix=TRACK):
    launcher = [] if kind == "tensor" else TORCHRUN
    command = [*prefix, sys.executable, *launcher, SUPPORT / "torch_ranks.py", kind]
    env = rig.environment(ON_ONE_GPU | {"NCCL_NVLS_ENABLE": 0, "TMPDIR": rig.root}, None)
    return rig.start(command, env=env)


@pytest.mark.parametrize("kind", ["tensor", "all_reduce", "ddp", "llama"])
@pytest.mark.long
def test_the_results_are_the_same_after_every_verb(rig, kind):
    if kind == "llama":
        pytest.importorskip("transformers")
    job = start(rig, kind)
    go_on(job, 10)
    for flags in ([], ["--to", rig.path()]) if REAL_GPU else ():
        assert rig.ckpt("suspend", "--pid", job.pid, *flags)["engine"] == "device"
        rig.ckpt("resume", "--pid", job.pid)
        go_on(job, 10)
    rig.save(job)
    go_on(job, 10)
    rig.stop(job, "--force")
    job = rig.adopt(rig.restore()["pid"], job.log)
    go_on(job, 10)

    target = ["--to", rig.serve("--allow-restore").url(), "--clone"]
    job.note_tree()
    moved = rig.adopt(rig.ckpt("migrate", "--pid", job.pid, *target)["pid"], job.log)
    go_on(moved, 10)
    assert_same_as_uninterrupted(lambda: start(rig, kind, prefix=()), job, moved)


@pytest.mark.gpu
def test_ddp_is_paused_at_50_random_moments(rig, record_property):
    job = start(rig, "ddp")
    longest = 0
    for _ in range(50):
        go_on(job, 1)
        time.sleep(random.random() / 10)
        paused = rig.ckpt("suspend", "--pid", job.pid, "--keep-buffer")
        longest = max(longest, paused["phases"]["lock"])
        rig.ckpt("resume", "--pid", job.pid)
    go_on(job)
    record_property("longest lock, seconds:", longest)
    assert_same_as_uninterrupted(lambda: start(rig, "ddp", prefix=()), job)
