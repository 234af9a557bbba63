#!/usr/bin/env bash
# Builds the Python package's wheel into DIR, with no network.
set -euo pipefail

dest=${1:?usage: build-wheel.sh DIR}
# setuptools builds in the source, and would also pack what an earlier build left there.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$(dirname "$0")"/{pyproject.toml,ckpt} "$work"
/usr/bin/python3 -m pip wheel --quiet --no-index --no-deps --no-build-isolation \
  --wheel-dir "$dest" "$work"
