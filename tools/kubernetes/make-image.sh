#!/usr/bin/env bash
# usage: make-image.sh FILE
# Packs the installation that this script is part of as the DaemonSet's image, localhost/ckpt:local.
# The result is an archive, so it needs no registry or engine.
set -euo pipefail
file=$(realpath -m "${1:?usage: make-image.sh FILE}")
here=$(dirname "$(realpath "$0")")

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
mkdir -p "$root/opt/ckpt"
cd "$here/../../.."
if [[ ! -e share/doc/ckpt/licenses/SOURCES ]]; then
  echo "An image needs the licences, which this host's dpkg has left out. Use ckpt's tarball." >&2
  exit 1
fi
cp -a --parents bin/ckpt lib/ckpt libexec/ckpt share/doc/ckpt/licenses "$root/opt/ckpt"
digest=$(cd "$root" && find . -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum)
echo "${digest:0:16}" >"$root/opt/ckpt/digest"
cp "$here/node.sh" "$root"
"$here/pack-image.sh" "$root" localhost/ckpt:local "$file"
echo "$file"
