"""A running `ckpt save --every`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any

from . import _program
from ._errors import Error, Json, error_of
from ._results import Saved

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 0.5


def _was_undone(result: Json) -> bool:
    return bool(result.get("error", {}).get("id") == "interrupted")


class Series:
    """Yields a Saved for each snapshot, and an Error for each save that failed.

    The saves go on whether or not anyone iterates, until the job ends or the series is closed.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        # Files, since a pipe that nobody reads would in the end hold up the saves.
        with contextlib.ExitStack() as files:
            self._stdout = files.enter_context(tempfile.TemporaryFile())
            self._stderr = files.enter_context(tempfile.TemporaryFile())
            self._process = _program.start("save", (), options, self._stdout, self._stderr)
            self._files = files.pop_all()
        # With --stop, SIGTERM would end the job.
        self._quiet_end = signal.SIGINT if options.get("stop") else signal.SIGTERM
        self._offset = 0
        self._unread = b""
        self._latest: Json | None = None
        self._is_over = False

    def __enter__(self) -> Series:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Series:
        return self

    def __next__(self) -> Saved | Error:
        """Raises the error that ends the series, if one does."""
        while not self._is_over:
            exit_code = self._process.poll()
            line = self._next_line()
            if line is None and exit_code is None:
                self._exit_code_within(_POLL_SECONDS)
            elif line is None:
                self._is_over = True
                if exit_code:
                    raise error_of(None, exit_code, self._log())
            elif (result := _program.result_in(line)) is None:
                continue
            elif not self._note(result)["ok"]:
                # Only an exit that follows tells a failed series from a failed save.
                exit_code = self._exit_code_within(_EXIT_SECONDS)
                if exit_code and not self._read_on():
                    self._is_over = True
                    raise error_of(result, exit_code, self._log())
                return error_of(result, result.get("exit_code", 1), self._log())
            elif "id" in result:
                return Saved(result)
        raise StopIteration

    def finish(self) -> None:
        """Ends the series; with stop=True, by a last snapshot that ends the job too.

        Raises if the last save failed, or if there is no last snapshot because the job ended first.
        The remaining results can still be iterated over.
        """
        self._process.terminate()
        exit_code = self._process.wait()
        unread = self._read_all().decode(errors="replace").splitlines()
        results = [self._latest, *map(_program.result_in, unread)]
        # Without stop=True, the signal undoes a save that is under way, which has then not failed.
        last = next((r for r in reversed(results) if r and (exit_code or not _was_undone(r))), None)
        if exit_code or (last is not None and not last["ok"]):
            raise error_of(last, exit_code or 1, self._log())

    def close(self) -> None:
        """Ends the series, and leaves the job running."""
        self._is_over = True
        with self._files:
            self._process.send_signal(self._quiet_end)
            self._process.wait()

    def _note(self, result: Json) -> Json:
        if not _was_undone(result):
            self._latest = result
        return result

    def _exit_code_within(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def _read_on(self) -> bytes:
        # Not read(), since ckpt writes at the same file position.
        more = os.pread(self._stdout.fileno(), 1 << 16, self._offset)
        self._offset += len(more)
        self._unread += more
        return self._unread

    def _read_all(self) -> bytes:
        while len(self._unread) < len(self._read_on()):
            pass
        return self._unread

    def _next_line(self) -> str | None:
        while b"\n" not in self._unread:
            known = len(self._unread)
            if len(self._read_on()) == known:
                return None
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")

    def _log(self) -> str:
        """The end of it, since a series can run for weeks."""
        size = os.fstat(self._stderr.fileno()).st_size
        return os.pread(self._stderr.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
