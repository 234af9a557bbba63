#!/usr/bin/env bash
# Sets up, builds, and leaves a .deb, a relocatable tarball and a wheel in build/release/packages.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/build.sh ckpt
cd build/release
cpack
cp share/ckpt/*.whl packages
