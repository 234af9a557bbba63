#!/usr/bin/env bash
# Sets up, builds, and leaves a .deb and a relocatable tarball in build/release/packages.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/build.sh ckpt
cd build/release
cpack
