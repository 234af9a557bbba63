"""An exception for each exit code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Blocker:
    """An obstacle, or as a warning something that a command went on in spite of."""

    id: str
    message: str
    remedy: str
    pid: int | None = None


def blockers_in(json: Json, key: str) -> tuple[Blocker, ...]:
    return tuple(
        Blocker(item.get("id", ""), item["message"], item["remedy"], item.get("pid"))
        for item in json.get(key, ())
    )


class Error(Exception):
    """A command did not succeed. `exit_code` is None if the program did not start."""

    def __init__(self, json: Json, exit_code: int | None, stderr: str = "") -> None:
        # Pickling makes it anew from these, as when it leaves a worker process.
        super().__init__(json, exit_code, stderr)
        self.id: str = json["error"].get("id", "")
        self.message: str = json["error"]["message"]
        self.remedy: str = json["error"]["remedy"]
        self.exit_code = exit_code
        self.blockers = blockers_in(json, "blockers")
        self.warnings = blockers_in(json, "warnings")
        self.stderr = stderr
        self.json = json

    def __str__(self) -> str:
        causes: tuple[Blocker | Error, ...] = self.blockers or (self,)
        return "\n".join(f"{cause.message}\n  {cause.remedy}" for cause in causes)


class Failed(Error):
    """Exit code 1: the command failed and was undone, so the job is as it was."""


class UsageError(Error):
    """Exit code 2: the arguments are wrong."""


class Refused(Error):
    """Exit code 3: the command was refused, and nothing was touched."""


class Damaged(Error):
    """Exit code 4: the snapshot is damaged, or of an unknown version."""


class JobPaused(Error):
    """Exit code 5: the job is intact but paused, until `recover`."""


class JobDied(Error):
    """Exit code 6: the job died."""


class OutcomeUnknown(Error):
    """Exit code 7: a migration's outcome is unknown, until `recover` asks the peer."""


_BY_EXIT_CODE = dict(
    enumerate((Failed, UsageError, Refused, Damaged, JobPaused, JobDied, OutcomeUnknown), 1)
)


def error_of(json: Json | None, exit_code: int, stderr: str) -> Error:
    if json is not None and "error" in json:
        return _BY_EXIT_CODE.get(exit_code, Error)(json, exit_code, stderr)
    ending = f"was ended by signal {-exit_code}" if exit_code < 0 else f"exited {exit_code}"
    error = {
        "id": "no-result",
        "message": f"ckpt {ending} without a result. {stderr[-1000:]}".strip(),
        "remedy": "If it was working on a job, call ckpt.recover().",
    }
    return Error({"error": error}, exit_code, stderr)
