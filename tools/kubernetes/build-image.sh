#!/usr/bin/env bash
# usage: build-image.sh [FILE]
# Builds ckpt, and then its image with make-image.sh. With CKPT_BUILD set, it takes that build.
set -euo pipefail
file=$(realpath -m "${1:-$(dirname "$0")/../../build/ckpt-image.tar}")
cd "$(dirname "$0")/../.."

[[ -n ${CKPT_BUILD:-} ]] || tools/build.sh
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cmake --install "${CKPT_BUILD:-build/release}" --prefix "$tree" --strip >/dev/null
"$tree/share/ckpt/kubernetes/make-image.sh" "$file"
