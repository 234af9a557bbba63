"""Takes measurements in a process of their own, so that one that fails or hangs costs no other.

The worker has its own /dev/shm and names of networks, which go when its last process does. Both it
and its parent adopt orphans, so that either can find and end all that the worker has started.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmark import Benchmark, Result
from harness import adopt_orphans, descendants, wait_until
from plan import Measurement, Workload

CLONE_NEWNS = 0x20000
PR_SET_PDEATHSIG = 1
# For a worker that has run out of time, to say where it was.
LAST_WORDS_SECONDS = 3
# What a shell had started before it became this program, such as the `tee` of `> >(tee log)`.
STRANGERS = descendants(os.getpid())[1:]


def interrupt_at_signals() -> None:
    """A handler also undoes a shell's ignoring of SIGINT, which the jobs would inherit."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def enter_own_mounts() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "the benchmark cannot have mounts of its own")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    # As big as the host's, since ckpt chooses its way by the room there.
    size = f"size={shutil.disk_usage('/dev/shm').total}"
    for directory in ("/dev/shm", "/run/netns"):
        Path(directory).mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", directory], check=True)


def end_descendants() -> None:
    """Returns once all are reaped, by when the driver has their GPU memory back."""

    def are_gone() -> bool:
        everyone = descendants(os.getpid())[1:]
        ours = set(everyone).difference(*map(descendants, STRANGERS))
        for pid in ours:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        return not ours

    # One that is stuck in the kernel may harm the next measurement, which will then say so.
    with contextlib.suppress(TimeoutError):
        wait_until(are_gone, "the jobs to end", 60, 0.02)


def tidy(bench: Benchmark) -> None:
    end_descendants()
    # A command that was killed leaves its journal, and perhaps a spool in /var/tmp.
    for journal in Path(os.environ["CKPT_STATE_DIR"]).glob("*.journal"):
        if snapshot_id := json.loads(journal.read_text())["id"]:
            for name in (snapshot_id, f".ckpt-partial-{snapshot_id}"):
                shutil.rmtree(Path("/var/tmp", name), ignore_errors=True)
        journal.unlink()
    shutil.rmtree(bench.scratch, ignore_errors=True)


class Worker:
    """Starts the workload, and takes the measurements in turn until one fails."""

    def __init__(self, bench: Benchmark, workload: Workload, wanted: Sequence[Measurement]) -> None:
        self._bench = bench
        bench.scratch.mkdir()
        self._reports, self._sender = multiprocessing.Pipe(duplex=False)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._work(workload, wanted)
            finally:
                os._exit(0)
        self._sender.close()

    def report(self, seconds: float) -> Result:
        """First that of the start, and then that of each measurement. It has a "state", and all
        but "measured" have a "reason"."""
        report: Result = {"state": "failed", "reason": "the worker was killed"}
        is_late = not self._reports.poll(max(seconds, 0))
        if is_late:
            os.kill(self._pid, signal.SIGTERM)
        with contextlib.suppress(EOFError):
            if self._reports.poll(LAST_WORDS_SECONDS):
                report = self._reports.recv()
        if is_late:
            report |= {"state": "timed out", "reason": f"it took more than {seconds:.0f} s"}
        return report

    def close(self) -> None:
        self._reports.close()
        tidy(self._bench)

    def _work(self, workload: Workload, wanted: Sequence[Measurement]) -> None:
        bench = self._bench
        try:
            # If the benchmark is killed with its process group, this is left to tidy up.
            os.setsid()
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
            adopt_orphans()
            enter_own_mounts()
            self._make_room()
            started = workload.start(bench)
            self._send({"state": "measured"})
            for measurement in wanted:
                bench.traces = bench.options.traces and bench.options.traces / measurement.name
                measurement.take(bench, started)
                bench.close()
                self._make_room()
                self._send({"state": "measured"})
        except BaseException as error:
            logs = sorted(bench.scratch.glob("*.log"), key=lambda log: log.stat().st_mtime)[-3:]
            ends = [log.read_text(errors="replace")[-3000:] for log in logs]
            # Where a message has a job's log, the cause is at its end.
            first, *rest = f"{type(error).__name__}: {error}".splitlines()
            reason = " ".join([first, *rest[-1:]])
            detail = "\n".join([traceback.format_exc(), *ends])
            self._send({"state": "failed", "reason": reason, "detail": detail})
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            tidy(bench)

    def _make_room(self) -> None:
        """The directories themselves stay, since a job may be working in one."""
        for directory in (self._bench.disk, self._bench.tmpfs):
            directory.mkdir(exist_ok=True)
            for entry in directory.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _send(self, report: Result) -> None:
        bench = self._bench
        self._sender.send(report | {"samples": dict(bench.samples), "limited_by": bench.limits})
        bench.samples.clear()
        bench.limits.clear()
