"""Times the wake of a parked job beside vLLM's sleep mode, stock and the disk. Run it as root.

A server's time is from the client's request to its first token. It needs a GPU and vLLM, except
that `--toy --parts large spill` runs a small job on any driver.
"""

import random
import time
from typing import Any
from urllib.error import HTTPError

import disk
from benchmark import Benchmark, heading, make_parser, print_gpu
from harness import GIB, Job, torch_job, wait_until
from vllm_job import free_port, post, server_command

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
        self.job = bench.start(command, run)
        self.first_token: object = None

    def wait_ready(self) -> "Server":
        wait_until(self._has_started, "the server", 400, 0.2)
        return self

    def _has_started(self) -> bool:
        if not self.job.alive():
            raise RuntimeError(f"the server has ended:\n{self.job.log.read_text()[-3000:]}")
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
            raise RuntimeError(f"a request failed:\n{self.job.log.read_text()[-3000:]}") from error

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


class Sharing(Benchmark):
    def total(self, job: Job, field: str) -> float:
        processes = self.ckpt("status", "status", "--pid", job.pid)["processes"]
        return sum(float(process[field]) for process in processes)

    def wait_until_parked(self, job: Job) -> None:
        """`status` says so only once the last block has gone."""
        status = ("status", "status", "--pid", job.pid)
        wait_until(lambda: self.ckpt(*status)["state"] == "parked", "a parked job", 400, 0.2)

    def time_wakes(self, name: str, server: Server) -> None:
        for _ in self.runs:
            self.wait_until_parked(server.job)
            with self.timed(name):
                server.ask()

    def sleep_mode(self) -> None:
        """One server stands for both of a pair: the one that sleeps, and the one that wakes."""
        server = Server(self, None).wait_ready()
        server.sleep()
        server.wake_and_ask()
        for _ in self.runs:
            with self.timed("sleeping pair"):
                server.sleep()
                with self.timed("sleep"):
                    server.wake_and_ask()
        self.end_jobs()

    def servers(self) -> None:
        self.sleep_mode()
        first, second = Server(self, IDLE), Server(self, IDLE)
        # While they load, the arbiter learns not to take their short rests for idleness.
        for server in [first, second] * 3:
            server.wait_ready()
        for server in [first, second] * len(self.runs):
            time.sleep(0.1)
            with self.timed("sharing pair"):
                server.ask()
        label = "Two servers that do not fit together, against sleep mode"
        self.ratio_row(label, "sleeping pair", "sharing pair")
        self.wait_until_parked(second.job)

        self.time_wakes("parked", first)
        self.ratio_row("A parked server on a free GPU, against sleep mode", "sleep", "parked")
        choose = random.Random(0)
        for _ in range(KV_BYTES // KV_BYTES_PER_TOKEN // LONG_PROMPT):
            prompt = choose.choices(range(1000, 100000), k=LONG_PROMPT)
            first.complete(prompt)
        self.time_wakes("full", first)
        if first.complete(prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0:
            raise RuntimeError("the server has lost its prefix cache")
        self.ratio_row("The same with 24 GiB of KV cache, which sleep mode drops", "sleep", "full")

    def large_job(self) -> list[str]:
        toy = [str(self.tree / "bin/sample_job"), "--gpu-mem", "64M"]
        return toy if self.options.toy else torch_job("llama", 80)

    def large(self) -> None:
        untracked, job = self.start(self.large_job()), self.start(self.large_job(), ["--track"])
        job.wait_ready()
        self.stock_swap("stock", untracked.wait_ready())
        self.swap("warm-up", job, "--keep-context")
        for _ in self.runs:
            self.swap("by hand", job, "--keep-context")
        self.ratio_row("`suspend --keep-context` and `resume`, against stock", "stock", "by hand")

    def spill(self) -> None:
        flags = ["--share", "--host-mem", "0", "--spill", str(self.disk)]
        job = self.start(self.large_job(), flags).wait_ready()
        _, rate = disk.ceiling(self.disk, GIB // 16 if self.options.toy else 4 * GIB)
        for _ in self.runs:
            self.ckpt("spill", "suspend", "--pid", job.pid, "--keep-context")
            self.samples["ceiling"].append(self.total(job, "spilled_bytes") / rate)
            before = self.total(job, "wake_seconds")
            self.ckpt("unspill", "resume", "--pid", job.pid)
            self.samples["spilled"].append(self.total(job, "wake_seconds") - before)
            job.check()
        self.ratio_row("A wake from the spill, against the disk's ceiling", "ceiling", "spilled")


def main() -> None:
    parts = ["servers", "large", "spill"]
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    if not options.toy:
        print_gpu()
    heading("", "The alternative", "ckpt", "Ratio")
    with Sharing(options) as bench:
        for part in options.parts:
            getattr(bench, part)()
            bench.end_jobs()
            bench.write_json()


if __name__ == "__main__":
    main()
