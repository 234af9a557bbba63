"""PyTorch jobs to measure and test ckpt on. They know nothing of ckpt.

Each prints "PID ready on the GPU", and answers SIGUSR1 with "PID check passed" if all that it
computes is bit for bit what it computed at the start. On SIGUSR2 it frees a tensor that
is older than all the others, allocates a new one, and prints "PID changed".

  llama     The reference job: a 3.5 B parameter bf16 Llama with random weights, a CUDA graph and
            256 MiB of pinned memory.
  random N  N GiB of random bytes.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable

import torch

Fingerprint = Callable[[], dict[str, object]]
PIECE = 1 << 22


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """One sum per piece, in which every word counts by its position."""
    factors = torch.arange(1, 2 * PIECE, 2, device="cuda")
    sums = [
        (piece.cuda() * factors[: len(piece)]).sum()
        for tensor in tensors
        for piece in tensor.detach().flatten().view(torch.int64).split(PIECE)
    ]
    return list(torch.stack(sums).tolist())


def llama() -> Fingerprint:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16)).eval()
    prompt = torch.arange(100, 116, device="cuda").unsqueeze(0)
    pinned = torch.randint(256, (256 << 20,), dtype=torch.uint8).pin_memory()

    layer = model.model.layers[0].mlp
    question = torch.randn(8, model.config.hidden_size, device="cuda")
    graph_input = question.clone()
    layer(graph_input)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph_output = layer(graph_input)

    def fingerprint() -> dict[str, object]:
        graph_input.copy_(question)
        graph_output.zero_()
        graph.replay()
        tokens = model.generate(prompt, max_new_tokens=16, do_sample=False, pad_token_id=0)
        return {
            "tokens": tokens.tolist(),
            "weights": checksums(model.parameters()),
            "graph": checksums([graph_output]),
            "pinned": checksums([pinned]),
        }

    return fingerprint


def random_bytes(gibibytes: int) -> Fingerprint:
    data = [
        torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda") for _ in range(gibibytes)
    ]
    return lambda: {"data": checksums(data)}


def main() -> None:
    asked: list[int] = []
    for wanted in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(wanted, lambda number, _frame: asked.append(number))
    spare = [torch.ones(30 << 20, dtype=torch.uint8, device="cuda")]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    fingerprint = llama() if sys.argv[1] == "llama" else random_bytes(int(sys.argv[2]))
    expected = fingerprint()
    print(os.getpid(), "ready on the GPU", flush=True)
    while True:
        time.sleep(0.02)
        question = asked.pop() if asked else None
        if question == signal.SIGUSR2:
            spare[0] = torch.ones(len(spare[0]) + (14 << 20), dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
            print(os.getpid(), "changed", flush=True)
        elif question:
            changed = [name for name, value in fingerprint().items() if value != expected[name]]
            print(os.getpid(), f"check FAILED {changed}" if changed else "check passed", flush=True)


if __name__ == "__main__":
    main()
