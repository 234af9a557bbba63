"""The main loop of a job that can say whether it is intact."""

import os
import signal
import time
from collections.abc import Callable

Fingerprint = Callable[[], dict[str, object]]


def serve(make: Callable[[], Fingerprint], change: Callable[[], None] = lambda: None) -> None:
    """Prints "PID ready on the GPU", and answers SIGUSR1 with "PID check passed" if the fingerprint
    is bit for bit what it was at the start. On SIGUSR2 it calls `change` and prints "PID changed".
    """
    fingerprint = make()
    expected = fingerprint()
    # Only now, since a compiler such as Triton's may take these signals for itself.
    asked: list[int] = []
    for wanted in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(wanted, lambda number, _frame: asked.append(number))
    print(os.getpid(), "ready on the GPU", flush=True)
    while True:
        time.sleep(0.02)
        question = asked.pop() if asked else None
        if question == signal.SIGUSR2:
            change()
            print(os.getpid(), "changed", flush=True)
        elif question:
            changed = [name for name, value in fingerprint().items() if value != expected[name]]
            print(os.getpid(), f"check FAILED {changed}" if changed else "check passed", flush=True)
