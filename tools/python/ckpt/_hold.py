"""Holds snapshots off, by the locks that docs/replicas.md describes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from . import _memfd

_NAME = "ckpt-hold"
# Not every build of Python has these constants.
_F_OFD_GETLK, _F_OFD_SETLKW = 36, 38
_FLOCK = struct.Struct("hhqqi4x")
# ckpt shuts the gate first, so that new sections cannot keep it waiting for ever.
_GATE, _INSIDE = 0, 1


@dataclass
class _Section:
    descriptor: int
    depth: int = 1


# It is made at import, because ckpt looks for it before it pauses the job.
_memfd_number = _memfd.create(_NAME)
_by_thread: dict[int, _Section] = {}


def _lock(descriptor: int, byte: int, kind: int) -> None:
    fcntl.fcntl(descriptor, _F_OFD_SETLKW, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))


def is_locked(descriptor: int, byte: int) -> bool:
    """Whether ckpt has locked that byte of the file."""
    question = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0)
    kind: int = _FLOCK.unpack(fcntl.fcntl(descriptor, _F_OFD_GETLK, question))[0]
    return kind != fcntl.F_UNLCK


def is_inside() -> bool:
    """Whether this thread holds snapshots off."""
    return threading.get_ident() in _by_thread


def _new_description() -> int:
    global _memfd_number
    # A daemon closes all its descriptors, and the number may by now be another file's.
    if not _memfd.is_named(f"/proc/self/fd/{_memfd_number}", _NAME):
        _memfd_number = _memfd.create(_NAME)
    return os.open(f"/proc/self/fd/{_memfd_number}", os.O_RDONLY)


def _forget_the_parents_sections() -> None:
    for section in _by_thread.values():
        os.close(section.descriptor)
    _by_thread.clear()


os.register_at_fork(after_in_child=_forget_the_parents_sections)


@contextlib.contextmanager
def no_snapshot() -> Iterator[None]:
    """No snapshot is taken inside this. If one is being taken, entering waits for it."""
    thread = threading.get_ident()
    section = _by_thread.get(thread)
    if section:
        section.depth += 1
    else:
        section = _Section(_new_description())
        try:
            _lock(section.descriptor, _GATE, fcntl.F_RDLCK)
            _lock(section.descriptor, _INSIDE, fcntl.F_RDLCK)
            _by_thread[thread] = section
            _lock(section.descriptor, _GATE, fcntl.F_UNLCK)
        except BaseException:
            _by_thread.pop(thread, None)
            os.close(section.descriptor)
            raise
    try:
        yield
    finally:
        section.depth -= 1
        # In a forked child, the section is the parent's and is no longer listed.
        if section.depth == 0 and _by_thread.get(thread) is section:
            del _by_thread[thread]
            # Closing is not enough while a child that C code forked has the description.
            _lock(section.descriptor, _INSIDE, fcntl.F_UNLCK)
            os.close(section.descriptor)
