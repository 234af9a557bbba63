"""Trains a Llama in fp32 with AdamW, and times its own steps. It uses the GPU if there is one.

On SIGUSR1 it takes a few more steps, and prints "PID report JSON" about the steps since the last
report. On SIGUSR2 it does so for the time of one `async_save`, whose buffer is already in use.
"""

import argparse
import importlib
import json
import math
import os
import shutil
import signal
import statistics
import time
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEQUENCE = 512
CALM_STEPS = 5


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            num_hidden_layers=options.layers,
            hidden_size=options.width,
            intermediate_size=options.width * 43 // 16,
            num_attention_heads=options.width // 128,
            vocab_size=options.vocabulary,
            use_cache=False,
        )
        with torch.device(DEVICE):
            self.model = LlamaForCausalLM(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.shape = (options.sequences, SEQUENCE)
        self.seconds: list[float] = []
        self.last_end = time.monotonic()

    def step(self) -> None:
        batch = torch.randint(self.model.config.vocab_size, self.shape, device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = self.model(batch, labels=batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        assert math.isfinite(loss.item())
        # From end to end, so that no moment is left out.
        now = time.monotonic()
        self.seconds.append(now - self.last_end)
        self.last_end = now

    def settle(self) -> None:
        for _ in range(CALM_STEPS):
            self.step()

    def forget_steps(self) -> None:
        self.step()
        self.seconds.clear()

    def state(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, parameter in self.model.named_parameters():
            tensors[name] = parameter.detach()
            for key, value in self.optimizer.state[parameter].items():
                tensors[f"{name}.{key}"] = value
        return tensors

    def report(self) -> None:
        self.settle()
        state = sum(tensor.nbytes for tensor in self.state().values())
        usual = statistics.median(self.seconds)
        figures = {
            "stall": max(self.seconds) - usual,
            "lost": sum(self.seconds) - usual * len(self.seconds),
            "step": usual,
            "state": state,
            "live": torch.cuda.memory_allocated() if DEVICE == "cuda" else state,
            "reserved": torch.cuda.memory_reserved(),
            "free": torch.cuda.mem_get_info()[0] if DEVICE == "cuda" else 0,
        }
        self.forget_steps()
        print(os.getpid(), "report", json.dumps(figures, separators=(",", ":")), flush=True)


def reserve(size: int) -> None:
    """Leaves used blocks in the allocator's cache, as a longer batch would have."""
    held = []
    while DEVICE == "cuda" and torch.cuda.memory_reserved() < size:
        held.append(torch.randn(64 << 20, device=DEVICE))


def async_saver(trainer: Trainer, directory: str) -> Callable[[], None]:
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(directory, cache_staged_state_dict=DEVICE == "cuda")
    # This is the part of a first call that pins the buffer.
    writer.stage(trainer.state())

    def save() -> None:
        trainer.forget_steps()
        trainer.settle()
        written = dcp.async_save(trainer.state(), storage_writer=writer, no_dist=True)
        while not written.done():
            trainer.step()
        written.result()
        trainer.report()
        shutil.rmtree(directory)

    return save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("layers", "width", "vocabulary", "sequences", "reserve"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--directory", required=True, help="for async_save")
    parser.add_argument("--cooperate", action="store_true", help="import ckpt.torch")
    options = parser.parse_args()
    if options.cooperate:
        importlib.import_module("ckpt.torch")

    torch.manual_seed(0)
    trainer = Trainer(options)
    trainer.step()
    trainer.step()
    reserve(options.reserve)
    trainer.forget_steps()
    asked: list[int] = []
    for wanted in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(wanted, lambda number, _frame: asked.append(number))
    print(os.getpid(), "ready", flush=True)
    save = None
    while True:
        trainer.step()
        question = asked.pop() if asked else None
        if question == signal.SIGUSR1:
            trainer.report()
        elif question:
            save = save or async_saver(trainer, options.directory)
            save()


if __name__ == "__main__":
    main()
