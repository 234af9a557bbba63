"""Promise: `ckpt run` keeps no job from starting, on one node or several."""

import subprocess
import sys

import pytest

from network import two_nodes
from rig import CKPT

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
RANK = """
import datetime, sys, torch, torch.distributed as dist
dist.init_process_group("gloo", sys.argv[1], datetime.timedelta(seconds=80), 2, int(sys.argv[2]))
total = torch.ones(1)
dist.all_reduce(total)
print(int(total))
"""


def variables(rig, *command, **given):
    """What the job gets. The words after the script are only looked at."""
    words = [CKPT, "run", "--track", "--", "sh", "-c", "env", *command]
    lines = subprocess.check_output(words, env=rig.environment(given, None), text=True)
    return dict(line.partition("=")[::2] for line in lines.splitlines())


def test_ranks_on_two_nodes_find_each_other(rig):
    pytest.importorskip("torch")
    nodes = rig.enter_context(two_nodes("10gbit"))
    ranks = []
    for number, node in enumerate(nodes):
        # Gloo listens at the address that the host's name resolves to.
        named = ["unshare", "--uts", "sh", "-c", f'hostname {node.address} && exec "$@"', "-"]
        job = [sys.executable, "-c", RANK, f"tcp://{nodes[0].address}:29500", str(number)]
        command = [*node.prefix, *named, CKPT, "run", "--", *job]
        ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        rig.callback(ranks[-1].kill)
    assert [rank.communicate(timeout=90)[0] for rank in ranks] == ["2\n", "2\n"]


@pytest.mark.unprivileged
@pytest.mark.parametrize(
    ("command", "given", "is_local"),
    [
        ("torchrun --nproc-per-node 8 train.py", {}, True),
        ("python -m torch.distributed.run --nnodes=1 train.py", {}, True),
        ("/opt/bin/vllm serve llama -tp 8", {"SLURM_NNODES": 1}, True),
        ("torchrun --nnodes 2 train.py", {}, False),
        ("torchrun --nnodes=1:4 train.py", {}, False),
        ("torchrun train.py", {"PET_NNODES": 2}, False),
        ("vllm serve llama -n 2", {}, False),
        ("vllm serve llama --distributed-executor-backend=ray", {}, False),
        ("vllm serve llama --config cluster.yaml", {}, False),
        ("python train.py", {}, False),
    ],
)
def test_only_a_job_of_one_node_is_kept_to_loopback(rig, command, given, is_local):
    found = variables(rig, *command.split(), **given)
    assert {name: found[name] for name in LOOPBACK if name in found} == (
        LOOPBACK if is_local else {}
    )


@pytest.mark.unprivileged
def test_multicast_is_turned_off_only_where_vllm_can_do_without(rig):
    names = ["TORCH_SYMM_MEM_DISABLE_MULTICAST", "VLLM_FLASHINFER_ALLREDUCE_BACKEND"]
    assert [variables(rig, "vllm", "serve").get(name) for name in names] == ["1", "trtllm"]
    assert not set(names) & set(variables(rig, "vllm", "serve", "--nnodes", "2"))
    assert names[0] not in variables(rig, "vllm", "serve", **{names[1]: "mnnvl"})


@pytest.mark.unprivileged
@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ({"NCCL_NET": "IB"}, "NCCL_IB_DISABLE", "1"),
        ({"NCCL_NET": "AWS Libfabric"}, "NCCL_NET_PLUGIN", "none"),
        ({"NCCL_ALGO": "nvls"}, "NCCL_NVLS_ENABLE", "0"),
        ({"UCX_NET_DEVICES": "mlx5_0:1"}, "UCX_TLS", "^ib"),
    ],
)
def test_no_default_takes_away_what_the_job_asks_for(rig, given, name, value):
    assert variables(rig)[name] == value
    assert name not in variables(rig, **given)
