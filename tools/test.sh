#!/usr/bin/env bash
# Sets up, builds, and runs every test that needs no GPU. The end-to-end tests skip without root.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup/install-deps.sh --test
tools/build.sh
tools/setup/build-release.sh
# Some of these wait for a while.
ctest --test-dir build/release --output-on-failure --parallel $((2 * $(nproc)))
/usr/bin/python3 -m pytest --quiet --numprocesses auto tests/e2e
