"""Importing this has snapshots wait for the end of a training step, and leave dead memory out.

Only `zero_grad` proves that gradients are dead, so a step ends with it if it comes before the next
forward pass. See docs/python.md.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from ._snapshot import end_of_step, on_snapshot
from ._torch_memory import leave_out_free_blocks

__all__: list[str] = []

# A method's name, and the id of the optimiser or model.
_Call = tuple[str, int]
# A search may make new optimisers without end.
_CALLS_MAX = 4096

# It changes with each operation that autograd records. Old versions of PyTorch lack these.
_forward_work = getattr(torch._C._autograd, "_get_sequence_nr", lambda: 0)
_not_compiled = getattr(torch, "_disable_dynamo", lambda function: function)
_compiler: Any = getattr(torch, "compiler", None)
_is_compiling: Callable[[], bool] = getattr(
    _compiler, "is_compiling", getattr(torch._utils, "is_compiling", lambda: False)
)


class _Loop:
    """Learns which call of `step` or `zero_grad` is the last before the next forward pass."""

    def __init__(self) -> None:
        self.steps = 0
        self.steps_ended = 0
        self.steps_at: dict[_Call, int] = {}
        self.is_followed: dict[_Call, bool] = {}
        # The calls since the last forward pass.
        self.row: dict[_Call, None] = {}
        self.last: _Call = ("", 0)
        self.work = 0

    def after(self, call: _Call) -> None:
        if len(self.steps_at) > _CALLS_MAX:
            self.steps_at.clear()
            self.is_followed.clear()
            self.row.clear()
        # A step that is compiled, or that a GradScaler skips, shows only by its zero_grad.
        if call[0] == "step" or self.steps_at.get(call) == self.steps:
            self.steps += 1
        self.steps_at[call] = self.steps

        work = _forward_work()
        follows = self.is_followed[self.last] = work == self.work and call not in self.row
        if not follows:
            self.row.clear()
        self.row[call] = None
        self.last, self.work = call, work

        if self.steps > self.steps_ended and not self.is_followed.get(call) and not _is_capturing():
            steps, self.steps_ended = self.steps - self.steps_ended, self.steps
            end_of_step(max(steps, 1))


def _is_capturing() -> bool:
    """The GPU cannot be paused until a capture has ended."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


_loop = _Loop()


def _after_step(optimizer: object, *_: object) -> None:
    if not _is_compiling():
        _loop.after(("step", id(optimizer)))


def _watched(zero_grad: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(zero_grad, updated=())
    def watched(self: object, *arguments: object, **options: object) -> Any:
        result = zero_grad(self, *arguments, **options)
        if not _is_compiling():
            _loop.after(("zero_grad", id(self)))
        return result

    return watched


def _install() -> None:
    # torch.optim hides this module of its own.
    optimizers = sys.modules[Optimizer.__module__]
    if register := getattr(optimizers, "register_optimizer_step_post_hook", None):
        register(_after_step)
    # PyTorch keeps the first out of compiled graphs too.
    Optimizer.zero_grad = _not_compiled(_watched(Optimizer.zero_grad))
    torch.nn.Module.zero_grad = _watched(torch.nn.Module.zero_grad)
    on_snapshot(leave_out_free_blocks, at_step=True)


_install()
