"""Two-rank PyTorch jobs that log as those of torch_jobs.py do: `torch_ranks.py KIND`.

All but `tensor` run under torchrun. With one GPU, both ranks use it.
"""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

from torch_jobs import DEVICE, REST_SECONDS, say, train

# On a CPU the steps would take most of a core. That size is still two chunks.
ELEMENTS = 4 << 20 if DEVICE == "cuda" else 1 << 19


def join():
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    if dist.get_rank() != 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def log_steps(take_step):
    say("ready")
    for step in itertools.count(1):
        say("step", step, take_step(step))
        time.sleep(REST_SECONDS)


def add_what_is_asked(shared, connection):
    while True:
        shared.add_(connection.recv())
        connection.send(shared.sum().item())


def tensor():
    """Each side writes in turn, and the result has what each then saw."""
    context = torch.multiprocessing.get_context("spawn")
    shared = torch.arange(ELEMENTS, device=DEVICE)
    ours, theirs = context.Pipe()
    context.Process(target=add_what_is_asked, args=[shared, theirs]).start()

    def take_step(step):
        written = shared.mul_(3).remainder_(1_000_003).sum().item()
        ours.send(step)
        seen = ours.recv()
        assert seen == written + step * ELEMENTS == shared.sum().item()
        return seen

    log_steps(take_step)


def all_reduce():
    """Every other one is in a CUDA graph."""
    join()
    values = torch.arange(ELEMENTS, device=DEVICE)

    def eager():
        dist.all_reduce(values.add_(dist.get_rank()))
        values.remainder_(1_000_003)

    ways = [eager, eager]
    eager()
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            eager()
        ways[1] = graph.replay
    log_steps(lambda step: ways[step % 2]() or values.sum().item())


def ddp():
    join()
    train(torch.nn.parallel.DistributedDataParallel, workers=0, data_seed=dist.get_rank())


def llama():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel
    from transformers import LlamaConfig, LlamaForCausalLM

    join()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    width = 2048 if DEVICE == "cuda" else 128
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 8}
    with torch.device(DEVICE):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, vocab_size=1000, **sizes)).eval()
    plan = {f"self_attn.{name}_proj": parallel.ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": parallel.ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    mesh = init_device_mesh(DEVICE, (2,))
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh, plan)
    tokens = list(range(16))

    def take_step(_step):
        logits = model(torch.tensor([tokens[-16:]], device=DEVICE)).logits[0, -1]
        tokens.append(logits.argmax().item())
        return logits.sum().item().hex()

    log_steps(take_step)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
