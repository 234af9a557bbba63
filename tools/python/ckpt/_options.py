"""The keywords of the commands, for type checkers. Each stands for the option of its name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import timedelta
from signal import Signals
from typing import Literal, TypedDict, Union

from ._program import Location

# A number is in seconds, and text is as on the command line.
Duration = Union[float, timedelta, str]
Gpus = Union[int, str, Iterable[Union[int, str]]]


class Common(TypedDict, total=False):
    program: Location | None
    after: str | None
    allow: str | Iterable[str]
    before: str | None
    compress: Literal["auto", "always", "never"]
    criu: Location | None
    encrypt_key: Location | None
    engine: Literal["auto", "device", "stream", "driver"]
    host_mem: int | str | None
    insecure: bool
    io: Literal["auto", "uring", "sync"]
    key_file: Location | None
    lock_timeout: Duration | None
    metrics_file: Location | None
    peer_timeout: Duration | None
    spool: Location | None
    threads: int | None
    trace: Location | None
    verbose: bool
    wait_gpu: Duration | None


class Saving(Common, total=False):
    files: Location | Iterable[Location]
    force: bool
    keep_connections: Duration | None
    no_trial: bool
    parent: Location | None
    stop: bool


class Placing(Common, total=False):
    clone: bool
    gpu: Gpus | None
    netns: Location | None
    pidfile: Location | None
    restore_files: bool
    signal: Signals | str | None
    stderr: Location | None
    stdout: Location | None


class Checking(Placing, total=False):
    force: bool
    keep_connections: Duration | None
    no_trial: bool


class Restoring(Placing, total=False):
    timeout: Duration | None
    cache: Location | None
    cache_size: int | str | None


class Migrating(Placing, total=False):
    files: Location | Iterable[Location]
    precopy: bool


Pairs = Mapping[str, object]
