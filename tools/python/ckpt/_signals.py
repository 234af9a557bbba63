"""How ckpt has a job's callbacks called."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

Callback = TypeVar("Callback", bound=Callable[[], object])


def status_field(process: str, name: bytes) -> str:
    status = Path(f"/proc/{process}/status").read_bytes()
    return status.partition(b"\n" + name + b":")[2].split()[0].decode()


def take_free_signal(handler: Callable[..., None], function: str) -> int:
    """Gives `handler` a real-time signal that nothing else uses, on behalf of `function`."""
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(f"the first call of ckpt.{function} must be on the main thread")
    # The kernel also knows of the handlers that C libraries have set.
    taken = 0
    for field in (b"SigCgt", b"SigIgn", b"SigBlk"):
        taken |= int(status_field("self", field), 16)
    # Libraries that do not look first take theirs from either end of the range.
    for number in range(signal.SIGRTMAX - 8, signal.SIGRTMIN, -1):
        if not taken >> (number - 1) & 1:
            signal.signal(number, handler)
            return number
    raise RuntimeError(f"ckpt.{function} needs a real-time signal, and none is free")


def call_all(callbacks: Iterable[Callable[[], object]], function: str) -> None:
    for callback in tuple(callbacks):
        try:
            callback()
        except Exception:
            # Raising would hit whatever the job was doing, which may be a write to sys.stderr.
            report = f"ckpt: an {function} callback failed:\n{traceback.format_exc()}"
            with contextlib.suppress(OSError):
                os.write(2, report.encode(errors="replace"))
