"""The codec on real weights, on one core, beside zstd level 1 and ZipNN.

Needs `pip install zipnn huggingface_hub safetensors`, and a build in build/release.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmark import BUILD, heading, row

KERNEL_BENCH = BUILD / "bin/kernel_bench"
RUNS = 5


def weights(model: str) -> list[torch.Tensor]:
    return list(load_file(hf_hub_download(model, "model.safetensors")).values())


def as_bytes(tensors: list[torch.Tensor]) -> bytes:
    return b"".join(t.flatten().view(torch.uint8).numpy().tobytes() for t in tensors)


def inputs() -> dict[str, bytes]:
    smol = weights("HuggingFaceTB/SmolLM2-135M-Instruct")
    gpt2 = weights("openai-community/gpt2")
    fp8 = [(t.float() * (448 / t.float().abs().max())).to(torch.float8_e4m3fn) for t in smol]
    return {
        "bf16": as_bytes(smol),
        "fp32": as_bytes(gpt2),
        "fp16": as_bytes([t.half() for t in gpt2]),
        "fp8": as_bytes(fp8),
        "random": os.urandom(256 << 20),
    }


def ours(name: str, data: bytes, *options: str) -> dict[str, tuple[float, float]]:
    """Ratio and median GB/s, by benchmark."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        path.write_bytes(data)
        flags = ["--benchmark_format=json", f"--benchmark_repetitions={RUNS}", *options]
        # So that a noisy neighbour slows the codec and its baseline alike.
        flags.append("--benchmark_enable_random_interleaving=true")
        report = json.loads(subprocess.check_output([str(KERNEL_BENCH), *flags, str(path)]))
    return {
        entry["name"].partition("/")[0]: (entry["ratio"], entry["bytes_per_second"] / 1e9)
        for entry in report["benchmarks"]
        if entry.get("aggregate_name") == "median"
    }


def zipnn(data: bytes) -> tuple[float, float, float]:
    """Ratio, and median GB/s each way. Like Google Benchmark, it counts CPU time."""
    if not hasattr(torch.jit, "script"):  # ZipNN decorates a function that it does not use here
        torch.jit.script = lambda function: function
    from zipnn import ZipNN

    codec = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
    encode, decode = [], []
    for _ in range(RUNS):
        scratch = bytearray(data)  # ZipNN reorders its input in place
        start = time.process_time()
        packed = codec.compress(scratch)
        middle = time.process_time()
        unpacked = codec.decompress(packed)
        decode.append(len(data) / (time.process_time() - middle) / 1e9)
        encode.append(len(data) / (middle - start) / 1e9)
        if bytes(unpacked) != data:
            raise RuntimeError("ZipNN did not return its input")
    return len(data) / len(packed), statistics.median(encode), statistics.median(decode)


def print_row(name: str, codec: str, found: dict[str, tuple[float, float]]) -> None:
    ratio, rate = found["encode"]
    row(name, codec, f"{ratio:.3f}", f"{rate:.2f}", f"{found['decode'][1]:.2f}")


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    heading("Data", "Codec", "Ratio", "Encode GB/s", "Decode GB/s")
    for name, data in inputs().items():
        found = ours(name, data)
        print_row(name, "ckpt", found)
        if name == "bf16":
            narrow = ours(name, data, "--avx2")
            print_row("", "ckpt, AVX2 only", narrow)
        ratio, rate = found["zstd"]
        row("", "zstd level 1", f"{ratio:.3f}", f"{rate:.2f}", "")
        if name == "bf16":
            ratio, encode, decode = zipnn(data)
            row("", "ZipNN", f"{ratio:.3f}", f"{encode:.2f}", f"{decode:.2f}")


if __name__ == "__main__":
    main()
