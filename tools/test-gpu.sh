#!/usr/bin/env bash
# Runs the tests that need a real GPU, as root, and prints a table. Arguments go to pytest.
# It needs a python3 with PyTorch, Transformers, TensorBoard and pytest, iproute2, and an idle GPU.
# Some tests also need bitsandbytes, the MinIO of `install-deps.sh --test`, or runc, which
# CKPT_RUNC can name.
# With CKPT_BUILD set, it tests that tree instead of building one. Several of these can share a GPU,
# each with other files in -k, if they all leave out the tests that need it: -m "not alone".
set -euo pipefail
cd "$(dirname "$0")/.."

if ! nvidia-smi --list-gpus; then
  echo "test-gpu: this machine has no usable NVIDIA GPU" >&2
  exit 1
fi
[[ -n ${CKPT_BUILD:-} ]] || tools/build.sh
CKPT_GPU=real exec python3 -m pytest --quiet --tb=short \
  tests/e2e/test_{gpu*,tracker,device_*,shared_memory,managed_memory,torch*,everyday,runc_job,getting_started,job_*,cuda_checkpoint,parking,sharing}.py "$@"
