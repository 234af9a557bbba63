"""vLLM's server: its restore beside a cold start, and its wake beside sleep mode.

A server's time is from the client's request, or from the start of `restore`, to its first token.
"""

import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from benchmark import Benchmark
from harness import GIB, wait_until
from plan import Measurement, Needs, Workload
from vllm_job import free_port, post, server_command

# Where server_command() writes them.
WEIGHTS = Path(tempfile.gettempdir(), f"ckpt-bench-llama-{os.getuid()}")
KV_BYTES = 24 * GIB
KV_BYTES_PER_TOKEN = 128 << 10
LONG_PROMPT = 8000
IDLE = ["--share", "--idle", "2s"]


class Server:
    """Takes most of the GPU, as vLLM does by default. With `run`, it is under `ckpt run` with those
    flags, and otherwise it has sleep mode."""

    def __init__(self, bench: Benchmark, run: list[str] | None) -> None:
        self.port = free_port()
        command = [*server_command(self.port, True, None), "--enable-prompt-tokens-details"]
        if run is None:
            command = ["env", "VLLM_SERVER_DEV_MODE=1", *command, "--enable-sleep-mode"]
        self.started = time.monotonic()
        self.job = bench.start(command, run)
        self.first_token: object = None

    def wait_ready(self) -> "Server":
        wait_until(self._has_started, "the server", 400, 0.2)
        self.start_seconds = time.monotonic() - self.started
        return self

    def _has_started(self) -> bool:
        if not self.job.alive():
            raise RuntimeError("the server has ended")
        try:
            self.ask()
        except OSError:
            return False
        return True

    def complete(self, prompt: list[int]) -> Any:
        question = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        try:
            return post(self.port, "/v1/completions", question)
        except HTTPError as error:
            raise RuntimeError(f"a request failed with {error}") from error

    def ask(self) -> None:
        token = self.complete(list(range(500, 508)))["choices"][0]["token_ids"]
        if self.first_token not in (None, token):
            raise RuntimeError(f"the answer was {self.first_token}, and is now {token}")
        self.first_token = token

    def sleep(self) -> None:
        post(self.port, "/sleep?level=1")

    def wake_and_ask(self) -> None:
        post(self.port, "/wake_up")
        self.ask()


def sleep_mode(bench: Benchmark, server: Server) -> None:
    """One server stands for both of a pair: the one that sleeps, and the one that wakes."""
    server.sleep()
    server.wake_and_ask()
    for _ in bench.runs:
        with bench.timed("pair"):
            server.sleep()
            with bench.timed("wake"):
                server.wake_and_ask()


def restore(bench: Benchmark, server: Server, place: str) -> None:
    snapshot = getattr(bench, place) / "snapshot"
    bench.samples["cold start"].append(server.start_seconds)
    # For the server to close the last connection, which the snapshot would otherwise have.
    time.sleep(0.5)
    bench.save("save", server.job, snapshot)
    for _ in bench.long_runs if place == "disk" else bench.runs:
        server.job.end()
        if place == "disk":
            bench.drop_page_cache()
        with bench.timed("first token"):
            bench.revive("restore", server.job, snapshot)
            server.ask()


def start_pair(bench: Benchmark) -> tuple[Server, Server]:
    first, second = Server(bench, IDLE), Server(bench, IDLE)
    # While they load, the arbiter learns not to take their short rests for idleness.
    for server in [first, second] * 3:
        server.wait_ready()
    return first, second


def in_turn(bench: Benchmark, pair: tuple[Server, Server]) -> None:
    for server in pair * len(bench.runs):
        time.sleep(0.1)
        with bench.timed("pair"):
            server.ask()


def wait_until_parked(bench: Benchmark, server: Server) -> None:
    """`status` says so only once the last block has gone."""
    status = ("status", "--pid", server.job.pid)
    wait_until(lambda: bench.ask(*status)["state"] == "parked", "a parked job", 400, 0.2)


def wakes(bench: Benchmark, pair: tuple[Server, Server]) -> None:
    first, second = pair
    wait_until_parked(bench, second)
    for _ in bench.runs:
        wait_until_parked(bench, first)
        with bench.timed("wake"):
            first.ask()


def wakes_with_cache(bench: Benchmark, pair: tuple[Server, Server]) -> None:
    choose = random.Random(0)
    for _ in range(KV_BYTES // KV_BYTES_PER_TOKEN // LONG_PROMPT):
        prompt = choose.choices(range(1000, 100000), k=LONG_PROMPT)
        pair[0].complete(prompt)
    wakes(bench, pair)
    if pair[0].complete(prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0:
        raise RuntimeError("the server has lost its prefix cache")


# The first also writes the weights. Sleep mode has a compile cache of its own, so the cold start
# compiles too.
WORKLOADS = [
    Workload(
        lambda bench: Server(bench, None).wait_ready(),
        135,
        Needs(gpu=60, ram=48, disk=16, modules=["vllm"]),
        [Measurement("sleep", sleep_mode, 13)],
    ),
    Workload(
        lambda bench: Server(bench, ["--track"]).wait_ready(),
        85,
        Needs(gpu=60, ram=64, disk=16, modules=["vllm"]),
        [
            Measurement("tmpfs", partial(restore, place="tmpfs"), 22),
            Measurement("disk", partial(restore, place="disk"), 24),
        ],
    ),
    Workload(
        start_pair,
        105,
        Needs(gpu=60, ram=80, disk=16, modules=["vllm"]),
        [
            Measurement("pair", in_turn, 4),
            Measurement("parked", wakes, 10),
            Measurement("cached", wakes_with_cache, 22),
        ],
    ),
]
