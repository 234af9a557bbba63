#!/usr/bin/env bash
# Sets up, builds, and leaves a .deb, a relocatable tarball and a wheel in build/release/packages.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/build.sh ckpt
tools/python/build-wheel.sh build/release/packages
cd build/release
cpack
