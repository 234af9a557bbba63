"""Trainers that log "PID step N WEIGHTS", the same in every run: `training_jobs.py KIND [ckpt]`.

With `ckpt` they import ckpt.torch, and log "PID callback N GRADIENTS" where a snapshot is taken.
They use the GPU if there is one.
"""

import itertools
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from torch_jobs import DEVICE, REST_SECONDS, make_model, say

ACCUMULATED = 2


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


class Log:
    def __init__(self, model):
        self.model = model
        self.step = 0
        if sys.argv[2:]:
            import ckpt.torch

            ckpt.on_snapshot(self.callback, at_step=True)

    def callback(self):
        kept = any(p.grad is not None for p in self.model.parameters())
        say("callback", self.step, "gradients" if kept else "none")

    def end_step(self):
        self.step += 1
        with torch.no_grad():
            local = (getattr(p, "to_local", lambda p=p: p)() for p in trained(self.model))
            say("step", self.step, sum(int(p.view(torch.int32).sum()) for p in local))
        if self.step == 3:
            say("ready")
        time.sleep(REST_SECONDS)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        return {"inputs": torch.arange(index, index + 64.0).sin()}


def loss_of(model, inputs):
    return torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))


def train(model, each_step=lambda: None, optimizer=None):
    log = Log(model)
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    while True:
        for _ in range(ACCUMULATED):
            loss_of(model, torch.randn(16, 64, device=DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        log.end_step()
        each_step()


def plain():
    train(make_model())


def littered():
    """Leaves 2 GiB in the GPU's cache once "litter" exists, half of it beside a tensor.

    Once "race" exists, a thread checks what it allocates, and what a CUDA graph computes.
    """
    model = make_model()
    ones = torch.ones(4 << 20, device=DEVICE)
    (ones * 2 + 1).sum()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        threes = ones * 2 + 1
    kept = []

    def check():
        while not Path("race").exists():
            time.sleep(0.01)
        say("racing")
        while True:
            fresh = torch.full((4 << 20,), 3.0, device=DEVICE)
            graph.replay()
            time.sleep(0.001)
            if not (fresh.eq(3).all() and threes.eq(3).all()):
                say("damaged")

    def litter():
        if not kept and Path("litter").exists():
            noise = [torch.empty(1 << 28, device=DEVICE).uniform_() for _ in range(2)]
            noise.clear()
            kept.append(torch.zeros(1 << 25, device=DEVICE))
            say("littered", torch.cuda.memory_reserved())

    threading.Thread(target=check, daemon=True).start()
    train(model, litter)


def qlora():
    """LoRA on 4-bit layers, with bitsandbytes' paged optimiser and 4 MiB of managed memory."""
    import bitsandbytes as bnb

    width, rank = 2048, 64  # it pages only the state of 100,000 numbers or more

    class Adapted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = bnb.nn.Linear4bit(width, width, False, torch.float32, quant_type="nf4")
            self.down = torch.nn.Linear(width, rank, bias=False)
            self.up = torch.nn.Linear(rank, width, bias=False)

        def forward(self, inputs):
            return torch.nn.functional.gelu(self.frozen(inputs) + self.up(self.down(inputs)))

    make_model()  # for its seed and its settings
    layers = [torch.nn.Linear(64, width), *(Adapted() for _ in range(8)), torch.nn.Linear(width, 1)]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = bnb.optim.PagedAdamW8bit(trained(model))

    def read_state_on_the_cpu():
        tensors = [t for state in optimizer.state.values() for t in state.values()]
        paged = [t for t in tensors if getattr(t, "is_paged", False)]
        say("paged", sum(t.nbytes for t in paged), sum(int(t.sum()) for t in paged))

    train(model, read_state_on_the_cpu, optimizer)


def join():
    """Two ranks on the CPU, and one on a GPU."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    else:
        store = f"file://{Path(f'store-{os.getpid()}').absolute()}"
        dist.init_process_group("gloo", store, rank=int(os.fork() == 0), world_size=2)


def ddp():
    join()
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    torch.manual_seed(dist.get_rank())
    train(model)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    join()
    model = make_model()
    fully_shard(model[0])
    train(fully_shard(model))


def trainer_arguments(directory, **more):
    import transformers

    return transformers.TrainingArguments(
        directory,
        max_steps=10**6,
        gradient_accumulation_steps=ACCUMULATED,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
        **more,
    )


def trainer():
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def forward(self, inputs):
            return {"loss": loss_of(self.layers, inputs)}

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            log.end_step()

    log = Log(Model())
    arguments = trainer_arguments(f"trainer-{os.getpid()}")
    transformers.Trainer(log.model, arguments, train_dataset=Data(), callbacks=[Callback()]).train()


def to_the_end():
    """With DataLoader workers and short epochs. Writes out/losses, until "enough" exists."""
    import transformers

    Path("out").mkdir(exist_ok=True)
    losses = Path("out/losses").open("w", buffering=1)  # noqa: SIM115
    steps = itertools.count(1)
    data = torch.utils.data.Subset(Data(), range(320))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def forward(self, inputs):
            loss, step = loss_of(self.layers, inputs), next(steps)
            print(step, loss.item().hex(), file=losses)
            say("step", step)
            if step == 3:
                say("ready")
            time.sleep(REST_SECONDS)
            return {"loss": loss}

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, _arguments, _state, control, **_):
            control.should_training_stop = Path("enough").exists()

    arguments = trainer_arguments("out/trainer", dataloader_num_workers=2)
    transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=[Callback()]).train()


def lightning():
    import pytorch_lightning as pl
    from pytorch_lightning.plugins.environments import LightningEnvironment

    batches = itertools.count(1)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def training_step(self, batch):
            return loss_of(self.layers, batch["inputs"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_end(self, *_):
            if next(batches) % ACCUMULATED == 0:
                log.end_step()

    log = Log(Model())
    pl.Trainer(
        max_epochs=-1,
        devices=1,
        accumulate_grad_batches=ACCUMULATED,
        barebones=True,
        # It would otherwise start MPI, where that is installed, to look for a cluster.
        plugins=[LightningEnvironment()],
    ).fit(log.model, torch.utils.data.DataLoader(Data(), 16))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
