"""Jobs that use the Python package: `python_jobs.py KIND`. They obey files in their directory."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import ckpt


def say(*words):
    os.write(1, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def idle():
    say("ready")
    while True:
        time.sleep(1000)


def report():
    """A parent and a forked child tell of each restore."""
    random.seed(0)
    ckpt.on_restore(lambda: 1 / 0)
    ckpt.on_restore(ckpt.reseed)

    @ckpt.on_restore
    def tell():
        ask = [sys.executable, "-c", "import ckpt; print(ckpt.generation())"]
        seen = {
            "values": ckpt.values(),
            "generation": ckpt.generation(),
            "in_a_new_child": int(subprocess.check_output(ask)),
            "sample": random.random(),
        }
        say("restored", json.dumps(seen).encode().hex())

    assert (ckpt.generation(), ckpt.values()) == (0, {})
    os.fork()
    idle()


def hold():
    """Stays in a section until "leave" exists, and nests another once "nest" does."""
    with ckpt.no_snapshot():
        if os.fork() == 0:
            return idle()
        say("ready")
        wait_for("nest")
        with ckpt.no_snapshot():
            say("nested")
        wait_for("leave")
    say("left")
    return idle()


def overlap():
    """Some thread is always in a section. A restore must find none there."""

    def work():
        while True:
            with ckpt.no_snapshot():
                generation = ckpt.generation()
                time.sleep(0.05)
                say("whole" if ckpt.generation() == generation else "torn", generation)

    for _ in range(4):
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.01)
    idle()


def chatter():
    """Writes what could be taken for ckpt's result."""
    say("ready")
    while True:
        os.write(1, b'{"ok":false} {"ok":')
        os.write(2, b"chatter\n")
        time.sleep(0.001)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
