#!/usr/bin/env bash
# Installs what is missing and builds into build/release. Arguments name targets; default: all.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup/install-deps.sh
cmake --preset release --log-level=WARNING ${CI:+-DCKPT_WERROR=ON} >/dev/null
cmake --build build/release --parallel "$(nproc)" --target "${@:-all}"
