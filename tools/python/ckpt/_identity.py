"""What a job can learn about its restores."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from . import _memfd
from ._signals import Callback, call_all, status_field, take_free_signal

_ESCAPED = "CKPT_ESCAPED_"

_callbacks: list[Callable[[], object]] = []
_announced_instance: str | None = None


def _identity_of(process: str) -> bytes | None:
    with contextlib.suppress(OSError):
        for number in sorted(map(int, os.listdir(f"/proc/{process}/fd")), reverse=True):
            link = f"/proc/{process}/fd/{number}"
            with contextlib.suppress(OSError):
                # A read-only one is some reader's, and may be of an earlier generation.
                if _memfd.is_named(link, "ckpt-identity") and os.lstat(link).st_mode & stat.S_IWUSR:
                    return Path(link).read_bytes()
    return None


def _unescaped(value: str) -> str:
    plain = re.sub(rb"\\x([0-9a-f]{2})", lambda code: bytes([int(code[1], 16)]), value.encode())
    return plain.decode(errors="replace")


def values() -> dict[str, str]:
    """CKPT_GENERATION, CKPT_INSTANCE, CKPT_SNAPSHOT and the values of `restore --set`.

    Empty in a job that has never been restored.
    """
    process = "self"
    # A child that was started since the restore may not have inherited the descriptor.
    while (identity := _identity_of(process)) is None:
        try:
            process = status_field(process, b"PPid")
        except OSError:
            return {}
    # Not splitlines(), which also splits at characters that a value may have.
    lines = (line.partition("=") for line in identity.decode(errors="replace").split("\n"))
    found = {key: value for key, equals, value in lines if equals}
    return {
        key: _unescaped(value) if _ESCAPED + key in found else value
        for key, value in found.items()
        if not key.startswith(_ESCAPED)
    }


def generation() -> int:
    """The number of restores and migrations that this job has been through."""
    return int(values().get("CKPT_GENERATION", 0))


def _announce(*_: object) -> None:
    global _announced_instance
    instance = values().get("CKPT_INSTANCE")
    # A snapshot can hold the previous restore's signal, still pending.
    if instance == _announced_instance:
        return
    _announced_instance = instance
    call_all(_callbacks, "on_restore")


def _listen() -> None:
    global _announced_instance
    _announced_instance = values().get("CKPT_INSTANCE")
    _memfd.create(f"ckpt-notify-{take_free_signal(_announce, 'on_restore')}")


def on_restore(callback: Callback) -> Callback:
    """Has `callback()` called after each restore of this process, or of one forked from it.

    It runs on the main thread, as a signal handler does. This can be used as a decorator.
    """
    if not _callbacks:
        _listen()
    _callbacks.append(callback)
    return callback


def reseed() -> None:
    """Gives new seeds to the global generators of random, ssl, NumPy and PyTorch, if imported."""
    if add := getattr(sys.modules.get("_ssl"), "RAND_add", None):
        add(os.urandom(48), 48.0)
    for module, function, size in (
        ("random", "seed", 16),
        ("numpy.random", "seed", 4),
        ("torch", "manual_seed", 7),
    ):
        # The function is missing while its module is halfway imported.
        if seed := getattr(sys.modules.get(module), function, None):
            seed(int.from_bytes(os.urandom(size), "little"))
