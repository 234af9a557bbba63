"""DDP under torchrun, and vLLM, on several nodes. Without a GPU, DDP uses Gloo on the CPU.

On one GPU, each rank's own NCCL_HOSTID makes NCCL take it for another node, and use sockets.
"""

import importlib.util
import random
import signal
import sys
import time

import pytest

from groups import Group
from harness import SUPPORT, script, wait_until
from rig import CKPT, REAL_GPU
from steps import assert_same_results, go_on, results

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

OWN_SHM = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'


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
        rig.save(job, to=rig.path("alone"), code=3).says("ranks outside the job", "--nodes")
    go_on(plain[0], 5)


def vllm(rank, nodes):
    place = [f"--nnodes={len(nodes)}", f"--node-rank={rank}", f"--master-addr={nodes[0].address}"]
    split = [f"--tensor-parallel-size={len(nodes)}", "--disable-custom-all-reduce"]
    small = ['--hf-overrides={"num_hidden_layers": 8}', f"--kv-cache-memory-bytes={1 << 30}"]
    return script("vllm_job", *place, *split, *small, *["--headless"] * (rank > 0))


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_vllm_answers_the_same_at_new_addresses(rig, switch):
    for turn in range(3):
        nodes = [switch.add_node() for _ in range(2)]
        # vLLM takes ranks that can share memory for ranks of one node.
        for node in nodes:
            node.prefix += ["unshare", "--mount", "sh", "-c", OWN_SHM, "sh"]
        # Without a limit, one rank's kernels would leave the other's no room on the one GPU.
        envs = [
            variables(rig, rank) | {"VLLM_HOST_IP": node.address, "NCCL_MAX_CTAS": 4}
            for rank, node in enumerate(nodes)
        ]
        group = Group(rig, rig.path(), nodes, command=vllm, env=envs.__getitem__)
        head = group.leader
        if turn == 0:
            wait_until(lambda h=head: h.job.lines("ready") or h.process.poll(), "vLLM", 400, 0.1)
        else:
            head.until(head.origin, "the restore")
        head.process.send_signal(signal.SIGUSR1)
        head.until(lambda h=head: h.job.lines("check"), "an answer")
        assert head.job.lines("check")[0][2] == "passed"
        group.notice(turn % 2)
        assert [run.results()[-1]["engine"] for run in group.runs] == ["device"] * 2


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


def test_ranks_without_gloo_are_recognised_by_their_launchers_store(rig, switch):
    """As with NCCL, whose own sockets look like any others."""
    nodes = [switch.add_node() for _ in range(2)]
    rig.path("rank.py").write_text("""
import os, socket, time
store = socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
print(os.getpid(), "ready", flush=True)
time.sleep(600)
""")
    jobs = []
    for rank, node in enumerate(nodes):
        command = [
            *node.prefix,
            CKPT,
            "run",
            "--",
            *torchrun(rank, nodes)[:-2],
            rig.path("rank.py"),
        ]
        jobs.append(rig.start(command, ready=0, env=rig.environment(variables(rig, rank), None)))
    for job in [one.wait_ready(1, 90) for one in jobs]:
        assert rig.ckpt("check", "--pid", job.pid, code=3).ids[0] == "several-nodes"
