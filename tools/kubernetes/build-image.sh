#!/usr/bin/env bash
# usage: build-image.sh [FILE]
# Builds the DaemonSet's image, localhost/ckpt:local, as an archive. It needs no registry or engine.
# With CKPT_BUILD set, it packs that build instead of making one.
set -euo pipefail
file=$(realpath -m "${1:-$(dirname "$0")/../../build/ckpt-image.tar}")
cd "$(dirname "$0")/../.."

[[ -n ${CKPT_BUILD:-} ]] || tools/build.sh
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
cmake --install "${CKPT_BUILD:-build/release}" --prefix "$root/opt/ckpt" --strip >/dev/null
digest=$(cd "$root" && find . -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum)
echo "${digest:0:16}" >"$root/opt/ckpt/digest"
cp tools/kubernetes/node.sh "$root"
tools/kubernetes/pack-image.sh "$root" localhost/ckpt:local "$file"
echo "$file"
