#!/usr/bin/env bash
# Installs what building and testing ckpt needs and this machine lacks; with --lint, the linters too.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(g++ clang cmake ninja-build pkg-config liburing-dev libzstd-dev libxxhash-dev libhwy-dev
  libasio-dev libmnl-dev libssl-dev libprotozero-dev libcli11-dev libfmt-dev nlohmann-json3-dev
  libgtest-dev libgmock-dev librapidcheck-dev libbenchmark-dev python3 python3-pytest
  git util-linux mount e2fsprogs iproute2 openssl dpkg-dev file debian-archive-keyring)
if [[ ${1:-} == --lint ]]; then
  packages+=(clang-format clang-tidy libclang-rt-dev shellcheck python3-venv)
fi

missing=()
for package in "${packages[@]}"; do
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
    missing+=("$package")
done

as_root=()
((EUID == 0)) || as_root=(sudo)
has_lists() { [[ -n $(apt-get indextargets) ]]; }
if ((${#missing[@]} > 0)) || ! has_lists; then
  "${as_root[@]}" apt-get update -qq
fi
if ((${#missing[@]} > 0)); then
  echo "Installing ${missing[*]}"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
fi

is_recent() {
  local version
  version=$(PATH=$PATH:/usr/sbin "$1" --version 2>/dev/null | sed -n 's/^Version: //p' || true)
  dpkg --compare-versions "${version:-0}" ge 4.2
}
if ! is_recent criu && ! is_recent .deps/criu/criu; then
  echo "Fetching CRIU"
  tools/setup/fetch-criu.sh .deps/criu
fi

if [[ ${1:-} == --lint && ! -x .deps/lint/bin/mypy ]]; then
  /usr/bin/python3 -m venv .deps/lint
  .deps/lint/bin/pip install --quiet ruff==0.6.9 mypy==1.11.2
fi
