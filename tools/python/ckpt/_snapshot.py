"""Lets a job get ready for a snapshot, by the file that docs/replicas.md describes."""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections.abc import Callable

from . import _hold, _memfd
from ._signals import Callback, call_all, take_free_signal

_NAME = "ckpt-ready"
# The places of the file's numbers.
_STEP, _STEP_MILLISECONDS, _REACHED, _READY, _SIGNAL, _ANSWERS = range(6)
# By then ckpt has paused the GPU, unless it waits for something that waits for this thread.
_WAIT_SECONDS_MAX = 5
_POLL_SECONDS = 0.001

_at_step: list[Callable[[], object]] = []


class _Process:
    """All that a forked child starts anew, since a data loader's worker takes no steps."""

    def __init__(self) -> None:
        self.descriptor = -1
        self.file: os.stat_result | None = None
        self.at_once: list[Callable[[], object]] = []
        self.signal = 0
        self.answers = 0
        self.step = 0
        self.step_seconds = 0.0
        self.step_began = time.monotonic()

    def has_file(self) -> bool:
        # A daemon closes all its descriptors, and the number may by now be another file's.
        with contextlib.suppress(OSError):
            if self.file and os.path.samestat(self.file, os.fstat(self.descriptor)):
                return True
        # After a restore only its name is the same. That needs /proc, which a job may lack.
        return _memfd.is_named(f"/proc/self/fd/{self.descriptor}", _NAME)

    def publish(self, place: int, *numbers: int) -> None:
        if not self.has_file():
            self.descriptor = -1  # If the next line fails, another file's locks must not count.
            self.descriptor = _memfd.create(_NAME)
            self.file = os.fstat(self.descriptor)
            os.pwrite(self.descriptor, struct.pack("6Q", 0, 0, 0, 0, self.signal, self.answers), 0)
        os.pwrite(self.descriptor, struct.pack(f"{len(numbers)}Q", *numbers), 8 * place)

    def try_to_publish(self, place: int, *numbers: int) -> None:
        """A job that is out of descriptors is saved wherever it is."""
        with contextlib.suppress(OSError):
            self.publish(place, *numbers)

    def is_wanted(self, step: int) -> bool:
        with contextlib.suppress(OSError):
            return _hold.is_locked(self.descriptor, step)
        return False

    def wait_for_snapshot(self, step: int) -> None:
        """What the job's signal handlers raise meanwhile, such as TimeoutError, is for the job."""
        self.try_to_publish(_REACHED, step)
        call_all(_at_step, "on_snapshot")
        self.try_to_publish(_READY, step)
        deadline = time.monotonic() + _WAIT_SECONDS_MAX
        # The lock is ckpt's, so it is gone if ckpt has died, and in a restored job.
        while not _hold.is_inside() and self.is_wanted(step) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


_process = _Process()


def _start_anew() -> None:
    global _process
    if _process.has_file():
        os.close(_process.descriptor)
    _process = _Process()


os.register_at_fork(after_in_child=_start_anew)


def _answer(*_: object) -> None:
    call_all(_process.at_once, "on_snapshot")
    _process.answers += 1
    _process.try_to_publish(_ANSWERS, _process.answers)


def on_snapshot(callback: Callback, *, at_step: bool = False) -> Callback:
    """Has `callback()` called before each save, suspend and migration of this process.

    It runs on the main thread, as a signal handler does. With `at_step`, it runs only inside the
    end_of_step() at which the snapshot is taken. This can be used as a decorator.
    """
    if at_step:
        _at_step.append(callback)
        return callback
    if not _process.signal:
        _process.signal = take_free_signal(_answer, "on_snapshot")
        _process.publish(_SIGNAL, _process.signal)
    _process.at_once.append(callback)
    return callback


def end_of_step(steps: int = 1) -> None:
    """Marks a good moment for a snapshot, `steps` after the last. If one is due, it is taken here.

    Processes whose counts of steps are equal stop at the same count.
    """
    if steps < 1:
        raise ValueError(f"steps must be 1 or more, and is {steps}")
    process = _process
    process.step = step = process.step + steps
    # Long and short steps may take turns, so a long one is forgotten only slowly.
    process.step_seconds = max(time.monotonic() - process.step_began, 0.9 * process.step_seconds)
    process.try_to_publish(_STEP, step, int(1000 * process.step_seconds))
    if process.is_wanted(step):
        process.wait_for_snapshot(step)
    process.step_began = time.monotonic()
