"""PyTorch jobs to measure and test ckpt on. They know nothing of ckpt.

Each answers as checked_job.py says. On SIGUSR2 it frees a tensor that is older than all the others,
and allocates a new one.

  llama [N]  A bf16 Llama with N layers of random weights, a CUDA graph and 256 MiB of pinned
             memory. The reference job has 16 (3.5 B parameters), and the large job 80.
  random N   N GiB of random bytes.
  eager      A small model, without a CUDA graph.
  compiled   A small model under torch.compile, with its CUDA graphs.
"""

import sys
from collections.abc import Callable, Iterable

import torch

from checked_job import Fingerprint, serve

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


def llama(layers: int = 16) -> Fingerprint:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers)).eval()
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


def eager() -> Fingerprint:
    layers = [torch.nn.Linear(4096, 4096) for _ in range(8)]
    model = torch.nn.Sequential(*layers).cuda()
    question = torch.randn(512, 4096, device="cuda")
    return lambda: {
        "output": checksums([model(question)]),
        "weights": checksums(model.parameters()),
    }


def compiled() -> Fingerprint:
    layers = [torch.nn.Linear(2048, 2048), torch.nn.GELU(), torch.nn.LayerNorm(2048)]
    model = torch.compile(torch.nn.Sequential(*layers).cuda(), mode="reduce-overhead")
    question = torch.randn(512, 2048, device="cuda")
    for _ in range(3):
        model(question)
    return lambda: {"output": checksums([model(question)])}


def reference_model() -> tuple[torch.nn.Module, Callable[[int], None]]:
    """With a function that has it generate so many tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16)).eval()
    prompt = torch.arange(100, 116, device="cuda").unsqueeze(0)

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompt, **lengths, do_sample=False, pad_token_id=0).tolist()

    return model, generate


def main() -> None:
    spare = [torch.ones(30 << 20, dtype=torch.uint8, device="cuda")]

    def change() -> None:
        spare[0] = torch.ones(len(spare[0]) + (14 << 20), dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()

    kinds: dict[str, Callable[..., Fingerprint]] = {
        "llama": llama,
        "random": random_bytes,
        "eager": eager,
        "compiled": compiled,
    }
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    serve(lambda: kinds[sys.argv[1]](*map(int, sys.argv[2:])), change)


if __name__ == "__main__":
    main()
