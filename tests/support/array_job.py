"""Jobs on other frameworks than PyTorch: `array_job.py jax|cupy`. See checked_job.py."""

import sys

from checked_job import Fingerprint, serve


def on_jax() -> Fingerprint:
    """It reserves three quarters of the GPU, and uses 256 MiB."""
    import jax

    weights = jax.random.normal(jax.random.key(0), (4, 4096, 4096))
    row = jax.random.normal(jax.random.key(1), (8, 4096))
    forward = jax.jit(lambda all_weights: jax.numpy.tanh(row @ all_weights / 64).sum(0))
    return lambda: {"output": forward(weights).tobytes()}


def on_cupy() -> Fingerprint:
    import cupy

    data = cupy.random.default_rng(0).standard_normal((4096, 4096), dtype=cupy.float32)
    mix = cupy.ElementwiseKernel("float32 x", "float32 y", "y = x * x - x", "mix")
    return lambda: {
        "product": (data @ data[:, :8]).get().tobytes(),
        "kernel": mix(data).get().tobytes(),
    }


if __name__ == "__main__":
    serve({"jax": on_jax, "cupy": on_cupy}[sys.argv[1]])
