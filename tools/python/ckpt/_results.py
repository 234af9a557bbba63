"""What the commands return. The fields are those of docs/commands.md."""

from __future__ import annotations

import os
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from ._errors import Json, blockers_in


def _unescape(text: str) -> str:
    """ckpt spells a backslash, a control character or a byte that is not UTF-8 as \\xNN."""
    raw = re.sub(rb"\\x([0-9a-fA-F]{2})", lambda code: bytes([int(code[1], 16)]), text.encode())
    return os.fsdecode(raw)


def _path(text: str) -> Path:
    return Path(_unescape(text))


class _Record:
    def __init__(self, json: Json) -> None:
        self.json = json

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items() if name != "json")
        return f"{type(self).__name__}({', '.join(fields)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


class Result(_Record):
    """What any command reports. `json` has all its fields, including a later release's."""

    def __init__(self, json: Json) -> None:
        super().__init__(json)
        self.seconds: float = json.get("seconds", 0.0)
        self.paused_seconds: float | None = json.get("paused_seconds")
        self.engine: str | None = json.get("engine")
        self.raw_bytes: int | None = json.get("raw_bytes")
        self.stored_bytes: int | None = json.get("stored_bytes")
        self.after_status: int | None = json.get("after_status")
        self.warnings = blockers_in(json, "warnings")


class Saved(Result):
    def __init__(self, json: Json) -> None:
        self.location = _unescape(json["location"])
        self.id: str = json["id"]
        super().__init__(json)


class PassedOver(NamedTuple):
    """A newer snapshot of a series, and why it was not restored."""

    location: str
    id: str
    message: str
    remedy: str


class MovedAside(NamedTuple):
    path: Path
    to: Path


class Restored(Result):
    """`stdout` and `stderr` name files made for a job that had nowhere else to write."""

    def __init__(self, json: Json) -> None:
        self.pid: int = json["pid"]
        self.location = _unescape(json["location"])
        self.generation: int = json["generation"]
        self.passed_over = tuple(
            PassedOver(_unescape(item["location"]), item["id"], item["message"], item["remedy"])
            for item in json.get("passed_over", ())
        )
        self.restored_files = tuple(map(_path, json.get("restored_files", ())))
        self.moved_aside = tuple(
            MovedAside(_path(item["path"]), _path(item["to"]))
            for item in json.get("moved_aside", ())
        )
        self.stdout: Path | None = None
        self.stderr: Path | None = None
        super().__init__(json)


class Migrated(Result):
    """`pid` is the job's PID on `peer`."""

    def __init__(self, json: Json) -> None:
        self.pid: int = json["pid"]
        self.peer: str = json["peer"]
        super().__init__(json)


def _parse_time(text: str) -> datetime:
    # Before Python 3.11, fromisoformat takes neither a Z nor every length of fraction.
    whole, fraction = re.split(r"\.|(?=Z)", text, maxsplit=1)
    microsecond = int(fraction.rstrip("Z").ljust(6, "0")[:6])
    return datetime.fromisoformat(whole).replace(microsecond=microsecond, tzinfo=timezone.utc)


class Snapshot(_Record):
    def __init__(self, json: Json) -> None:
        self.location = _unescape(json["location"])
        self.id: str = json["id"]
        self.created = _parse_time(json["created"])
        self.labels = dict[str, str](json.get("labels", {}))
        self.raw_bytes: int = json["raw_bytes"]
        self.stored_bytes: int = json["stored_bytes"]
        super().__init__(json)


class Pruned(Result):
    def __init__(self, json: Json) -> None:
        self.removed = tuple(map(Snapshot, json["removed"]))
        self.kept = tuple(map(Snapshot, json["snapshots"]))
        super().__init__(json)


class Process(_Record):
    def __init__(self, json: Json) -> None:
        self.pid: int = json["pid"]
        self.state: str = json["state"]
        self.gpu_bytes: int = json["gpu_bytes"]
        self.parked_bytes: int = json.get("parked_bytes", 0)
        super().__init__(json)


class Job(_Record):
    """`location` is the snapshot that has a paused job's GPU state, if one does."""

    def __init__(self, json: Json) -> None:
        self.pid: int = json["pid"]
        self.state: str = json["state"]
        self.processes = tuple(map(Process, json["processes"]))
        self.location = _unescape(json["location"]) if "location" in json else None
        super().__init__(json)
