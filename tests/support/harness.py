"""Starts, watches and ends jobs, for the benchmarks and the end-to-end tests."""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

GIB = 1 << 30
# In seconds, for a step that is only slow on a busy host. No test that passes waits it out.
PATIENCE = 120
SUPPORT = Path(__file__).parent
SOURCE = SUPPORT.parents[1]
Reading = TypeVar("Reading")


def adopt_orphans() -> None:
    """Makes restored jobs our children, so that we can reap them and free their PIDs."""
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def wait_until(
    condition: Callable[[], object], what: str, seconds: float = PATIENCE, interval: float = 0.005
) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(interval)


def process_state(pid: int) -> str:
    """As in ps(1); empty if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except OSError:
        return ""


def name_of(pid: int) -> str:
    """Empty if there is no such process. A new one has its parent's until it names itself."""
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").removesuffix("\n")
    except OSError:
        return ""


def threads_of(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def children_of(thread: int) -> list[int]:
    try:
        return list(map(int, Path(f"/proc/{thread}/task/{thread}/children").read_text().split()))
    except OSError:
        return []


def descendants(pid: int) -> list[int]:
    """The process, and then its descendants."""
    tree = [pid]
    for member in tree:
        tree += [child for thread in threads_of(member) for child in children_of(thread)]
    return tree


def has_ended(pid: int) -> bool:
    """The main thread is a zombie before the other threads have let go of the files."""
    return process_state(pid) in ("", "Z") and len(threads_of(pid)) <= 1


def wait_until_at_rest(pid: int) -> None:
    """Until no thread of its tree runs, or waits for a core or for the disk, or until it has had
    ample time to finish what it was doing. Ours do not count."""

    def states() -> set[str]:
        tree = set(descendants(pid)) - {os.getpid()}
        return {process_state(thread) for member in tree for thread in threads_of(member)}

    # One whose child was stopped between vfork and exec seems to wait for the disk for ever.
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not states() & {"R", "D"}, "a moment of rest", 10)


def signal_all(pids: Iterable[int], number: int) -> None:
    """Any of them may have gone since it was listed."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def stop_tree(pid: int) -> list[int]:
    """Sends SIGSTOP to it and its descendants, even to those that are forked meanwhile."""
    stopped: list[int] = []
    while fresh := [member for member in descendants(pid) if member not in stopped]:
        signal_all(fresh, signal.SIGSTOP)
        stopped += fresh
    return stopped


def number_in(path: str, key: str) -> int:
    lines = Path(path).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key + ":"))


def unique_name() -> str:
    """For what the whole host shares, such as a cgroup. A PID is unique only in its namespace."""
    return f"ckpt-test-{uuid.uuid4().hex[:12]}"


def remove_cgroup(directory: Path) -> None:
    """Once it is empty. A command's worker may outlast the command by a moment."""

    def is_removed() -> bool:
        try:
            directory.rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    wait_until(is_removed, "an empty cgroup")


def criu_of(tree: Path) -> Path:
    """The CRIU that the ckpt in `tree` uses."""
    bundled = tree / "libexec/ckpt/criu/criu"
    return bundled if bundled.exists() else Path(shutil.which("criu") or "criu")


def script(name: str, *arguments: object) -> list[str]:
    """The command for one of the Python programs in this folder."""
    return [sys.executable, str(SUPPORT / f"{name}.py"), *map(str, arguments)]


def torch_job(*arguments: object) -> list[str]:
    return script("torch_job", *arguments)


def memory_job(mebibytes: int) -> list[str]:
    return script("memory_job", mebibytes)


class Job:
    """A job that logs "PID ready ..." and answers SIGUSR1 with "PID check passed"."""

    def __init__(self, command: Sequence[object] | int, log: Path, **popen: Any) -> None:
        """Starts `command`, or stands for the restored process with that PID."""
        self.log = log
        self._process = None
        self._others: list[int] = []
        if not isinstance(command, int):
            with log.open("ab") as output:
                defaults: dict[str, Any] = {
                    "stdin": subprocess.DEVNULL,
                    "stdout": output,
                    "stderr": output,
                    "start_new_session": True,
                }
                self._process = subprocess.Popen(list(map(str, command)), **defaults | popen)
            command = self._process.pid
        self.pid: int = command
        self.pids = [self.pid]

    def lines(self, word: str) -> list[list[str]]:
        rows = [line.split() for line in self.log.read_text(errors="replace").split("\n")[:-1]]
        return [row for row in rows if row[1:2] == [word]]

    def wait_ready(self, processes: int = 1, seconds: float = 400) -> "Job":
        wait_until(
            lambda: len(self.lines("ready")) >= processes or not self.alive(), "a job", seconds
        )
        if not self.alive():
            raise RuntimeError(f"the job did not start:\n{self.log.read_text()}")
        # A job that is not waited for may be ready all the same, with a PID of another namespace.
        rows = self.lines("ready") if processes else []
        self.pids = list(dict.fromkeys([self.pid, *(int(row[0]) for row in rows)]))
        return self

    def alive(self) -> bool:
        return process_state(self.pid) not in ("", "Z")

    def anonymous_bytes(self) -> int:
        return number_in(f"/proc/{self.pid}/status", "RssAnon") * 1024

    def check(self) -> None:
        """Raises unless every process is running and finds its state unchanged."""
        before = len(self.lines("check"))
        for pid in self.pids:
            os.kill(pid, signal.SIGUSR1)
        wanted = before + len(self.pids)
        wait_until(lambda: len(self.lines("check")) >= wanted or not self.alive(), "a check")
        verdicts = [row[2] for row in self.lines("check")]
        if verdicts != ["passed"] * wanted:
            raise AssertionError(f"the job is not intact:\n{self.log.read_text()[-2000:]}")

    def change(self) -> None:
        """Has a memory_job rewrite some of its memory."""
        before = len(self.lines("changed"))
        os.kill(self.pid, signal.SIGUSR2)
        wait_until(lambda: len(self.lines("changed")) > before, "a change")

    def reap(self) -> None:
        """Frees the PIDs of a job that has ended."""
        for pid in self.pids + self._others:
            # Only then have its children come to us.
            wait_until(lambda: has_ended(pid), "the job to end")  # noqa: B023
        for pid in self.pids + self._others:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        if self._process:
            self._process.returncode = 0
        self._others = []

    def note_tree(self) -> None:
        """Remembers the processes that print nothing, to end and reap them too."""
        if self.alive():
            self._others = [pid for pid in descendants(self.pid) if pid not in self.pids]

    def end(self) -> None:
        self.note_tree()
        signal_all(self.pids + self._others, signal.SIGKILL)
        self.reap()


def memory_in_use() -> int:
    """All the host's anonymous and shared memory, whoever holds it."""
    return 1024 * sum(number_in("/proc/meminfo", key) for key in ("AnonPages", "Shmem"))


@contextlib.contextmanager
def sampling(read: Callable[[], Reading], seconds: float) -> Iterator[list[Reading]]:
    """Yields a list that gains a reading at once, and then at that interval."""
    readings = [read()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(seconds):
            readings.append(read())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def watching_memory() -> contextlib.AbstractContextManager[list[int]]:
    return sampling(memory_in_use, 0.005)
