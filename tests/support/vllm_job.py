"""vLLM's OpenAI server, on a Llama of 8 B parameters with dummy weights and an 8 GiB KV cache.

This process starts the server, and answers as checked_job.py says by asking it for a completion.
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

from checked_job import Fingerprint, serve

MODEL = {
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


def start_server() -> Fingerprint:
    # The same path each time, which vLLM's compile cache goes by.
    model = Path(tempfile.gettempdir(), f"ckpt-bench-llama-{os.getuid()}")
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(MODEL))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = {
        "model": model,
        "host": "127.0.0.1",
        "port": port,
        "load-format": "dummy",
        "kv-cache-memory-bytes": 8 << 30,
        "gpu-memory-utilization": 0.2,
        "attention-backend": "FLASH_ATTN",
    }
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--skip-tokenizer-init"]
    command += [f"--{name}={value}" for name, value in options.items()]
    server = subprocess.Popen(command, env=os.environ | SETTINGS)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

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
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(question).encode(),
            {"Content-Type": "application/json"},
        )
        with direct.open(request, timeout=120) as reply:
            choice = json.load(reply)["choices"][0]
        return {"tokens": choice["token_ids"], "logprobs": choice["logprobs"]}

    while server.poll() is None:
        try:
            fingerprint()
        except OSError:
            time.sleep(0.1)
        else:
            return fingerprint
    raise RuntimeError("the server has ended")


if __name__ == "__main__":
    serve(start_server)
