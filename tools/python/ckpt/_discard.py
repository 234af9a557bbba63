"""Takes dead memory out of snapshots. They do not store zeros, so it is enough to clear it."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

_PIECE = 1 << 20
_POINTER_CONTEXT, _POINTER_GPU = 1, 9


def _refusal(flaw: str) -> ValueError:
    return ValueError(f"ckpt.discard needs a writable, contiguous buffer of plain data: {flaw}")


def _clear_on_host(view: memoryview) -> None:
    if view.readonly or not view.c_contiguous or "O" in view.format:
        raise _refusal("this one is read-only, has gaps, or holds Python objects")
    if view.nbytes == 0:
        return
    zeros = bytes(_PIECE)
    with view.cast("B") as plain:
        for start in range(0, len(plain), _PIECE):
            with plain[start : start + _PIECE] as piece:
                # Writing would give memory to pages that have none.
                if not zeros.startswith(piece):
                    piece[:] = zeros[: len(piece)]


def _extent(interface: dict[str, Any]) -> tuple[int, int]:
    """The address and size of a CUDA array."""
    address, is_read_only = interface["data"]
    shape = interface["shape"]
    size = item = int(interface["typestr"][2:].partition("[")[0])
    for stride, length in sorted(zip(interface.get("strides") or (), shape)):
        if length > 1 and stride != size:
            raise _refusal("this array has gaps")
        size *= length
    if is_read_only:
        raise _refusal("this array is read-only")
    return address, item * math.prod(shape)


def _clear_on_gpu(address: int, size: int) -> None:
    import ctypes

    start, end = -(-address // 4), (address + size) // 4
    if end <= start:
        return
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise RuntimeError(f"ckpt.discard failed: {name} gave CUDA error {code}")

    pointer = ctypes.c_uint64(4 * start)
    context, previous, gpu = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    with contextlib.ExitStack() as undo:
        call("cuPointerGetAttribute", ctypes.byref(context), _POINTER_CONTEXT, pointer)
        # Mapped memory and pools belong to no context.
        if not context:
            call("cuPointerGetAttribute", ctypes.byref(gpu), _POINTER_GPU, pointer)
            call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
            undo.callback(call, "cuDevicePrimaryCtxRelease_v2", gpu)
        call("cuCtxGetCurrent", ctypes.byref(previous))
        call("cuCtxSetCurrent", context)
        undo.callback(call, "cuCtxSetCurrent", previous)
        # Any stream may still read the array, or be the next to write it.
        call("cuCtxSynchronize")
        call("cuMemsetD32Async", pointer, 0, ctypes.c_size_t(end - start), None)
        call("cuCtxSynchronize")


def discard(buffer: Any) -> None:
    """Gives up what `buffer` holds now, so that snapshots leave it out until it is written again.

    It takes a PyTorch tensor, an object with `__cuda_array_interface__`, or a host buffer such as
    a NumPy array. The buffer stays allocated, and what it then holds is not defined.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(buffer, torch.Tensor):
        with torch.inference_mode(buffer.is_inference()):
            buffer.data.zero_()
    elif interface := getattr(buffer, "__cuda_array_interface__", None):
        _clear_on_gpu(*_extent(interface))
    else:
        with memoryview(buffer) as view:
            _clear_on_host(view)
