"""Runs the ckpt program."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, Union

from ._errors import Error, Json, error_of

Location = Union[str, "os.PathLike[str]"]


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        # ckpt reads no exponents.
        return f"{value:f}".rstrip("0").rstrip(".")
    if isinstance(value, signal.Signals):
        return value.name
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)


def _option(name: str, value: object) -> Iterator[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or value is False:
        return
    if value is True:
        yield flag
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if "=" in key:
                raise ValueError(f"a key cannot contain '=': {key!r}")
            yield f"{flag}={key}={os.fspath(item) if isinstance(item, os.PathLike) else item}"
    elif isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        items = [_text(item) for item in value]
        for item in [",".join(items)] if name == "gpu" and items else items:
            yield from _option(name, item)
    elif text := _text(value):
        yield f"{flag}={text}"
    else:
        # After a bare "--name=", ckpt would take the next word as the value.
        raise ValueError(f"{name} is empty")


def _location(value: Location) -> str:
    """Standard input and output are not the caller's here, so "-" is a name like any other."""
    text = os.fspath(value)
    return "./" + text if text.startswith("-") else text


def start(
    verb: str,
    locations: Sequence[Location],
    options: Mapping[str, Any],
    stdout: IO[bytes],
    stderr: IO[bytes],
) -> subprocess.Popen[bytes]:
    program = os.fspath(options.get("program") or os.environ.get("CKPT_PROGRAM") or "ckpt")
    words = [program, verb, "--json", *map(_location, locations)]
    for name, value in options.items():
        if name in ("from", "to") and value is not None:
            words += _option(name, _location(value))
        elif name != "program":
            words += _option(name, value)
    try:
        # In its own session, it gets a terminal's Ctrl-C once, from us. A second ends a rollback.
        return subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
    except OSError as cause:
        error = {
            "id": "no-program",
            "message": f"cannot run {program}: {cause.strerror}",
            "remedy": "Install ckpt on the PATH, or name it in CKPT_PROGRAM.",
        }
        raise Error({"error": error}, None) from cause


def wait(process: subprocess.Popen[bytes]) -> int:
    """Turns an interruption into a rollback, where subprocess.run would leave the job paused."""
    try:
        return process.wait()
    except BaseException:
        process.terminate()
        process.wait()
        raise


def result_in(output: str) -> Json | None:
    """Finds ckpt's object among whatever a restored job has written around it."""
    end = len(output)
    while (end := output.rfind('{"ok":', 0, end)) >= 0:
        with contextlib.suppress(ValueError):
            found: Json = json.JSONDecoder().raw_decode(output, end)[0]
            if "blockers" in found and "warnings" in found:
                return found
    return None


class Capture:
    """A file for one of ckpt's outputs. A pipe would stay open as long as a job inherits it."""

    def __init__(self, suffix: str) -> None:
        descriptor, name = tempfile.mkstemp(prefix="ckpt-job-", suffix=suffix)
        os.close(descriptor)
        self._path = Path(name)
        self._is_kept = False
        self.file = self._path.open("ab")

    def __enter__(self) -> Capture:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
        if not self._is_kept:
            self._path.unlink(missing_ok=True)

    def read(self) -> str:
        return self._path.read_text("utf-8", "replace")

    def leave_to(self, job: int) -> Path | None:
        """Keeps the file, and returns its path, if that job writes to it."""
        ours = os.fstat(self.file.fileno())
        tree = [Path(f"/proc/{job}")]
        for process in tree:
            for stream in ("fd/1", "fd/2"):
                with contextlib.suppress(OSError):
                    if os.path.samestat(ours, (process / stream).stat()):
                        self._is_kept = True
                        return self._path
            with contextlib.suppress(OSError):
                for children in process.glob("task/*/children"):
                    tree += (Path("/proc", pid) for pid in children.read_text().split())
        return None


def run_into(
    stdout: Capture,
    stderr: Capture,
    verb: str,
    locations: Sequence[Location],
    options: Mapping[str, Any],
) -> Json:
    exit_code = wait(start(verb, locations, options, stdout.file, stderr.file))
    result = result_in(stdout.read())
    if exit_code != 0 or result is None:
        raise error_of(result, exit_code, stderr.read())
    return result


def run(verb: str, locations: Sequence[Location], options: Mapping[str, Any]) -> Json:
    with Capture(".out") as stdout, Capture(".err") as stderr:
        return run_into(stdout, stderr, verb, locations, options)
