"""A job and ckpt find each other by the names of memfds. See docs/replicas.md."""

import os

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, _CLOSE_ON_EXEC)
    # Pythons that are built for an old glibc, as conda's are, lack the function.
    import ctypes

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def is_named(link: str, name: str) -> bool:
    try:
        return os.readlink(link) == f"/memfd:{name} (deleted)"
    except OSError:
        return False
