"""A function for each command. Each raises an Error unless the command exits 0."""

from __future__ import annotations

from typing import TYPE_CHECKING, overload

from ._options import Checking, Common, Duration, Gpus, Migrating, Pairs, Restoring, Saving
from ._program import Capture, Location, run, run_into
from ._results import Job, Migrated, Pruned, Restored, Result, Saved, Snapshot
from ._series import Series

if TYPE_CHECKING:
    from typing_extensions import Unpack


def save(
    pid: int, to: Location, *, labels: Pairs | None = None, **options: Unpack[Saving]
) -> Saved:
    """Snapshots a process and its descendants."""
    return Saved(run("save", (), {"pid": pid, "to": to, "label": labels, **options}))


def series(
    pid: int,
    to: Location,
    *,
    every: Duration,
    keep: int | None = None,
    labels: Pairs | None = None,
    lease: Duration | None = None,
    **options: Unpack[Saving],
) -> Series:
    """Starts to save a job now and after each interval. Use the result in a `with`."""
    rules = {"every": every, "keep": keep, "lease": lease}
    return Series({"pid": pid, "to": to, "label": labels, **rules, **options})


def restore(
    source: Location, *, values: Pairs | None = None, **options: Unpack[Restoring]
) -> Restored:
    """Starts a saved job again, from a snapshot or from the newest whole one of a series."""
    with Capture(".out") as stdout, Capture(".err") as stderr:
        arguments = {"from": source, "set": values, **options}
        restored = Restored(run_into(stdout, stderr, "restore", (), arguments))
        restored.stdout = stdout.leave_to(restored.pid)
        restored.stderr = stderr.leave_to(restored.pid)
        return restored


def suspend(
    pid: int,
    to: Location | None = None,
    *,
    keep_buffer: bool = False,
    keep_context: bool = False,
    **options: Unpack[Common],
) -> Result:
    """Frees a job's GPU. Its state goes to the job's RAM, or to a directory.

    With `keep_context` it parks a tracked job, whose context stays on the GPU.
    """
    kept = {"keep_buffer": keep_buffer, "keep_context": keep_context}
    return Result(run("suspend", (), {"pid": pid, "to": to, **kept, **options}))


def resume(
    pid: int, source: Location | None = None, *, gpu: Gpus | None = None, **options: Unpack[Common]
) -> Result:
    """Puts a suspended job back on the GPU."""
    return Result(run("resume", (), {"pid": pid, "from": source, "gpu": gpu, **options}))


def migrate(
    pid: int, to: str, *, values: Pairs | None = None, **options: Unpack[Migrating]
) -> Migrated:
    """Moves a job to the node at tcp://HOST:PORT."""
    return Migrated(run("migrate", (), {"pid": pid, "to": to, "set": values, **options}))


def check(
    pid: int | None = None,
    to: Location | None = None,
    *,
    source: Location | None = None,
    **options: Unpack[Checking],
) -> Result:
    """Raises Refused, with every blocker, if something is in the way. Changes nothing."""
    return Result(run("check", (), {"pid": pid, "to": to, "from": source, **options}))


@overload
def status(pid: int, **options: Unpack[Common]) -> Job: ...
@overload
def status(pid: None = None, **options: Unpack[Common]) -> tuple[Job, ...]: ...
def status(pid: int | None = None, **options: Unpack[Common]) -> Job | tuple[Job, ...]:
    """The state of one job, or of every job that uses a GPU or that ckpt has paused."""
    result = run("status", (), {"pid": pid, **options})
    return tuple(map(Job, result["jobs"])) if pid is None else Job({"pid": pid, **result})


def recover(
    pid: int, source: Location | None = None, *, force: bool = False, **options: Unpack[Common]
) -> Result:
    """Brings a job back after an interrupted command."""
    return Result(run("recover", (), {"pid": pid, "from": source, "force": force, **options}))


def inspect(source: Location, **options: Unpack[Common]) -> Snapshot:
    """Describes a snapshot. Its `json` has the manifest's fields."""
    return Snapshot(run("inspect", [source], options))


def verify(source: Location, **options: Unpack[Common]) -> Result:
    """Checks every byte of a snapshot, and raises Damaged if one is wrong."""
    return Result(run("verify", [source], options))


def copy(
    source: Location, to: Location, *, force: bool = False, **options: Unpack[Common]
) -> Result:
    """Copies a snapshot, and checks it on the way."""
    return Result(run("copy", [source, to], {"force": force, **options}))


def list(
    location: Location, *, labels: Pairs | None = None, **options: Unpack[Common]
) -> tuple[Snapshot, ...]:
    """The snapshots in a directory, series or server that have those labels, oldest first."""
    return tuple(map(Snapshot, run("list", [location], {"label": labels, **options})["snapshots"]))


def delete(source: Location, *, recursive: bool = False, **options: Unpack[Common]) -> Result:
    """Removes a snapshot or a series; with recursive=True, every series in a folder."""
    return Result(run("delete", [source], {"recursive": recursive, **options}))


def prune(
    location: Location,
    *,
    keep: int | None = None,
    keep_within: Duration | None = None,
    labels: Pairs | None = None,
    dry_run: bool = False,
    **options: Unpack[Common],
) -> Pruned:
    """Removes all snapshots but the newest `keep` and those younger than `keep_within`."""
    rules = {"keep": keep, "keep_within": keep_within, "label": labels, "dry_run": dry_run}
    return Pruned(run("prune", [location], {**rules, **options}))
