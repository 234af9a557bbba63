"""A small job for `ckpt run --to`: `supervised_job.py [WAY...]`. It logs "PID step N".

It exits with the number in the file "exit", once that exists. The file "poison" is used up, and
makes the job exit with 1 whenever "trigger" exists, from then on and in all its later snapshots.
"""

import os
import signal
import sys
import time
from pathlib import Path


def say(*words: object) -> None:
    os.write(1, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


def sleep_for_ever() -> None:
    while True:
        time.sleep(1000)


def fork_sleeper(word: str) -> None:
    if os.fork() == 0:
        say(word)
        sleep_for_ever()


def end_gracefully(*_: object) -> None:
    say("signal", "TERM")
    os._exit(0)


def main(ways: list[str]) -> None:
    signal.signal(signal.SIGUSR1, lambda *_: say("signal", "USR1"))
    if "graceful" in ways:
        signal.signal(signal.SIGTERM, end_gracefully)
    if "worker" in ways:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        fork_sleeper("worker")
    if "daemon" in ways:
        if os.fork() == 0:
            os.setsid()
            fork_sleeper("daemon")
            os._exit(0)
        os.wait()
    if "leader" in ways and os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            fork_sleeper("daemon")
            os._exit(0)
        os.wait()
        sleep_for_ever()
    ballast = os.urandom(24 << 20) if "big" in ways else b""
    steps = None
    if "files" in ways:
        Path("out").mkdir(exist_ok=True)
        steps = Path("out/steps").open("w", buffering=1)  # noqa: SIM115
    say("ready", len(ballast))
    is_poisoned = False
    for step in range(1, 10**6):
        if Path("poison").exists():
            is_poisoned = True
            Path("poison").unlink()
        if is_poisoned and Path("trigger").exists():
            sys.exit(1)
        if Path("exit").exists():
            sys.exit(int(Path("exit").read_text() or 0))
        if steps:
            print(step, file=steps)
        say("step", step)
        time.sleep(0.02)


if __name__ == "__main__":
    main(sys.argv[1:])
