"""A job of NCCL ranks with bf16 weights: `ranks_job.py RANKS GIBIBYTES`, which they divide up.

This process is rank 0, and answers as checked_job.py says. With one GPU, all ranks use it, which
needs NCCL 2.30 or later.
"""

import os
import sys
import tempfile
from multiprocessing.synchronize import Semaphore

import torch
import torch.distributed as dist

from checked_job import Fingerprint, serve
from torch_job import checksums


def join(rank: int, ranks: int, gibibytes: int, meeting_place: str) -> Fingerprint:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.manual_seed(rank)
    dist.init_process_group("nccl", f"file://{meeting_place}", rank=rank, world_size=ranks)
    weights = [
        torch.randn(1 << 29, dtype=torch.bfloat16, device="cuda") for _ in range(gibibytes // ranks)
    ]

    def fingerprint() -> dict[str, object]:
        sums = torch.tensor(checksums(weights), device="cuda")
        dist.all_reduce(sums)
        return {"weights": sums.tolist()}

    return fingerprint


def follow(rank: int, ranks: int, gibibytes: int, meeting_place: str, asked: Semaphore) -> None:
    fingerprint = join(rank, ranks, gibibytes, meeting_place)
    while asked.acquire():
        fingerprint()


def lead(ranks: int, gibibytes: int) -> Fingerprint:
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS="4")
    shared = ranks, gibibytes, os.path.join(tempfile.mkdtemp(), "store")
    context = torch.multiprocessing.get_context("spawn")
    questions = {rank: context.Semaphore(0) for rank in range(1, ranks)}
    for rank, asked in questions.items():
        context.Process(target=follow, args=(rank, *shared, asked)).start()
    own = join(0, *shared)

    def fingerprint() -> dict[str, object]:
        for asked in questions.values():
            asked.release()
        return own()

    return fingerprint


if __name__ == "__main__":
    serve(lambda: lead(int(sys.argv[1]), int(sys.argv[2])))
