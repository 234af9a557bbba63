"""DDP under torchrun on several nodes. Without a GPU it uses Gloo on the CPU.

On one GPU, each rank's own NCCL_HOSTID makes NCCL take it for another node, and use sockets.
"""

import importlib.util
import random
import sys
import time

import pytest

from groups import Group
from harness import SUPPORT
from rig import CKPT, REAL_GPU
from steps import assert_same_results, go_on, results

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def torchrun(rank, nodes):
    place = [f"--nnodes={len(nodes)}", f"--node_rank={rank}", f"--master_addr={nodes[0].address}"]
    # On Python 3.11, the torchrun of Debian's PyTorch 1.13 fails on its own defaults for these.
    # There is no rank 9, so they make no files.
    logs = [] if REAL_GPU else ["--redirects=9:2", "--tee=9:2"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *place, *logs]
    return [*launcher, SUPPORT / "torch_ranks.py", "ddp"]


def variables(rig, rank):
    interfaces = {"GLOO_SOCKET_IFNAME": "link0", "NCCL_SOCKET_IFNAME": "link0"}
    return interfaces | {"NCCL_HOSTID": f"node-{rank}", "TMPDIR": rig.root, "OMP_NUM_THREADS": 1}


def start_plain(rig, nodes):
    """Only node 0 logs its steps."""
    jobs = []
    for rank, node in enumerate(nodes):
        command = [*node.prefix, CKPT, "run", "--", *torchrun(rank, nodes)]
        jobs.append(rig.start(command, ready=0, env=rig.environment(variables(rig, rank), None)))
    return jobs


@pytest.mark.long
@pytest.mark.parametrize(("count", "losses"), [(2, 10)] if REAL_GPU else [(2, 3), (4, 1)])
def test_ddp_loses_nodes_and_computes_the_same_elsewhere(rig, switch, count, losses):
    chance = random.Random(count)
    logs = []
    for turn in range(losses + 1):
        nodes = [switch.add_node() for _ in range(count)]
        options = ["--every", "1s"]
        group = Group(
            rig, rig.path(), nodes, *options, command=torchrun, env=lambda r: variables(rig, r)
        )
        logs.append(group.leader.job)
        # While the job starts, saves may find its connections being made.
        group.leader.await_steps(5)
        assert (group.leader.origin() is None) == (turn == 0)
        if turn == losses:
            group.notice()
            break
        # The first may be from before those steps.
        group.forgive().await_saves(1 if turn else 2)
        time.sleep(chance.uniform(0, 2))
        group.lose(chance.randrange(count))
    assert min(results(logs[-1])) > 1

    plain = start_plain(rig, [switch.add_node() for _ in range(count)])
    assert_same_results(plain[0], *logs)
    for job in (plain[0], plain[-1]):
        rig.save(job, code=3).says("ranks outside the job", "--nodes")
    go_on(plain[0], 5)


def test_gloo_without_a_launcher_is_recognised_too(rig, switch):
    nodes = [switch.add_node() for _ in range(2)]
    program = """
import os, sys, time, torch.distributed as dist
dist.init_process_group("gloo", f"tcp://{sys.argv[1]}:7000", rank=int(sys.argv[2]), world_size=2)
print(os.getpid(), "ready", flush=True)
time.sleep(600)
"""
    jobs = []
    for rank, node in enumerate(nodes):
        command = [*node.prefix, CKPT, "run", "--", sys.executable, "-c", program]
        env = rig.environment(variables(rig, rank), None)
        jobs.append(rig.start([*command, nodes[0].address, rank], ready=0, env=env))
    job = jobs[1].wait_ready(1, 90)
    assert rig.ckpt("check", "--pid", job.pid, code=3).ids[0] == "several-nodes"
    assert "several-nodes" in rig.save(job, "--allow", "several-nodes").ids
