"""vLLM's OpenAI server, on a Llama of 8 B parameters with dummy weights and an 8 GiB KV cache.

This process starts the server, and answers as checked_job.py says by asking it for a completion.
Dummy weights repeat, which flatters a snapshot. With the argument `distinct` it loads random ones,
which it first writes to the temporary directory, once. They take 15 GiB. Arguments that start with
"--" go to vLLM. With --headless this process becomes a node other than the first, and is silent.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path
from typing import Any

from checked_job import Fingerprint, serve

MODEL: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    # Dummy weights are tiny. Without these two, every prompt would get the same flat answer.
    "rms_norm_eps": 1e-12,
    "logit_scale": 5e4,
}
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def write_weights(folder: Path) -> None:
    """Gaussian, so that they compress as a trained model's do."""
    import torch
    from safetensors.torch import save_file

    hidden, inner, words = (MODEL[f"{name}_size"] for name in ("hidden", "intermediate", "vocab"))
    shared = hidden * MODEL["num_key_value_heads"] // MODEL["num_attention_heads"]
    layer: dict[str, tuple[int, ...]] = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (shared, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
        **{f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")},
    }
    files = [
        {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        for number in range(MODEL["num_hidden_layers"])
    ]
    table = (words, hidden)
    files.append({"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)})
    for number, shapes in enumerate(files):
        file = folder / f"model-{number:03}.safetensors"
        if file.exists():
            continue
        tensors = {
            f"{name}.weight": torch.randn(shape, device="cuda") * 0.02 + (len(shape) == 1)
            for name, shape in shapes.items()
        }
        save_file({name: one.bfloat16().cpu() for name, one in tensors.items()}, folder / "draft")
        (folder / "draft").rename(file)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return int(unused.getsockname()[1])


def server_command(port: int, is_distinct: bool, kv_bytes: int | None = 8 << 30) -> list[str]:
    """Without `kv_bytes`, vLLM sizes the cache by the memory that it finds free."""
    # The same path each time, which vLLM's compile cache goes by.
    model = Path(tempfile.gettempdir(), f"ckpt-bench-llama-{os.getuid()}")
    model.mkdir(exist_ok=True)
    # Another node may be reading it.
    draft = model / f"config-{uuid.uuid4().hex}"
    draft.write_text(json.dumps(MODEL))
    draft.rename(model / "config.json")
    if is_distinct and not (model / f"model-{MODEL['num_hidden_layers']:03}.safetensors").exists():
        # In a process of its own, so that this one has no context.
        subprocess.run([sys.executable, __file__, "weights", model], check=True)
    options = {
        "model": model,
        "host": "127.0.0.1",
        "port": port,
        "load-format": "safetensors" if is_distinct else "dummy",
        "attention-backend": "FLASH_ATTN",
    }
    if kv_bytes is not None:
        options |= {"kv-cache-memory-bytes": kv_bytes, "gpu-memory-utilization": 0.2}
    unset = [f"{name}={value}" for name, value in SETTINGS.items() if name not in os.environ]
    command = ["env", *unset, sys.executable]
    command += ["-m", "vllm.entrypoints.openai.api_server", "--skip-tokenizer-init"]
    return command + [f"--{name}={value}" for name, value in options.items()]


def post(port: int, path: str, body: object = None) -> Any:
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=120) as reply:
        return json.loads(reply.read() or "null")


def start_server() -> Fingerprint:
    port = free_port()
    flags = [word for word in sys.argv[1:] if word.startswith("--")]
    command = server_command(port, "distinct" in sys.argv[1:]) + flags
    if "--headless" in flags:
        module = command.index("-m")
        command[module : module + 2] = [__file__, "headless"]
        os.execvp(command[0], command)
    server = subprocess.Popen(command)

    def fingerprint() -> dict[str, object]:
        question = {
            "prompt": list(range(500, 564)),
            "max_tokens": 24,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": 3,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": uuid.uuid4().hex,  # so that it computes the prompt each time
        }
        choice = post(port, "/v1/completions", question)["choices"][0]
        return {"tokens": choice["token_ids"], "logprobs": choice["logprobs"]}

    while server.poll() is None:
        try:
            fingerprint()
        except OSError:
            time.sleep(0.1)
        else:
            return fingerprint
    raise RuntimeError("the server has ended")


def serve_headless(flags: list[str]) -> None:
    """As `vllm serve --headless`, which would import the packages of all its other subcommands."""
    from vllm.entrypoints.cli import serve as command
    from vllm.entrypoints.openai import cli_args
    from vllm.utils import argparse_utils

    parser = cli_args.make_arg_parser(argparse_utils.FlexibleArgumentParser())
    parser.set_defaults(api_server_count=0)
    command.run_headless(parser.parse_args(flags))


if __name__ == "__main__":
    if sys.argv[1:2] == ["weights"]:
        write_weights(Path(sys.argv[2]))
    elif sys.argv[1:2] == ["headless"]:
        serve_headless(sys.argv[2:])
    else:
        serve(start_server)
