"""Leaves the free blocks of PyTorch's caching allocator out of a snapshot."""

from __future__ import annotations

import collections
import inspect
import os
from typing import Any

import torch

from ._discard import discard

# A smaller block cannot hold a whole chunk of a snapshot.
_BLOCK_BYTES_MIN = 2 << 20

Segment = dict[str, Any]


def _segments() -> list[Segment]:
    if getattr(torch.cuda, "get_allocator_backend", lambda: "native")() != "native":
        return []
    # A job that records its allocations has a long history of them.
    known = inspect.signature(torch.cuda.memory_snapshot).parameters
    options = {"include_traces": False} if "include_traces" in known else {}
    return list(torch.cuda.memory_snapshot(**options))


def _free_blocks(segments: list[Segment], device: int) -> dict[int, int]:
    """The sizes, by address, of those that an allocation on the current stream can get."""
    stream = torch.cuda.current_stream(device).cuda_stream
    found = {}
    for segment in segments:
        # A CUDA graph has a pool of its own, and goes on using the blocks that are free there.
        is_private = any(segment.get("segment_pool_id", ()))
        if is_private or (segment["device"], segment.get("stream")) != (device, stream):
            continue
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive" and block["size"] >= _BLOCK_BYTES_MIN:
                found[address] = block["size"]
            address += block["size"]
    return found


def _discard_blocks(blocks: dict[int, int], device: int) -> None:
    """Another thread may have taken any by now, so each is cleared only as a tensor of ours.

    The allocator gives the smallest block that fits, and so the very one that has the size.
    """
    for size, count in collections.Counter(blocks.values()).items():
        held = []
        for _ in range(count):
            held.append(torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}"))
            discard(held[-1])
            if held[-1].data_ptr() not in blocks:
                return  # The allocator works otherwise, and going on would make it grow.


def leave_out_free_blocks() -> None:
    if not torch.cuda.is_initialized():
        return
    if os.environ.get("CKPT_TORCH_KEEP_CACHE", "0") in ("", "0"):
        torch.cuda.empty_cache()
    # What is left shares a segment with a tensor.
    segments = _segments()
    for device in {segment["device"] for segment in segments}:
        _discard_blocks(_free_blocks(segments, device), device)
        torch.cuda.current_stream(device).synchronize()
