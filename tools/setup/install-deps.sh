#!/usr/bin/env bash
# Installs what building ckpt needs and this machine lacks. --test adds the programs that the
# end-to-end tests run, --lint the linters, and --fuzz the fuzzer.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(g++ clang cmake ninja-build pkg-config liburing-dev libzstd-dev libxxhash-dev libhwy-dev
  libasio-dev libmnl-dev libssl-dev libprotozero-dev libcli11-dev libfmt-dev nlohmann-json3-dev
  libgtest-dev libgmock-dev librapidcheck-dev libbenchmark-dev python3 python3-pytest
  libcurl4-openssl-dev libpugixml-dev busybox-static jq python3-pip python3-setuptools python3-wheel
  git util-linux mount e2fsprogs iproute2 openssl dpkg-dev file debian-archive-keyring)
if [[ ${1:-} == --lint ]]; then
  packages+=(clang-format clang-tidy-22 shellcheck python3-venv)
elif [[ ${1:-} == --fuzz ]]; then
  # Debian 12's default Clang cannot compile the C++ library's ranges.
  packages+=(clang-22 libclang-rt-22-dev)
elif [[ ${1:-} == --test ]]; then
  packages+=(python3-pytest-xdist python3-torch python3-ipykernel python3-absl python3-protobuf python3-six
    python3-boto3 curl netavark systemd dbus-daemon dbus-session-bus-common python3-filelock python3-fsspec python3-psutil python3-regex
    python3-requests python3-tqdm python3-yaml)
  command -v micromamba >/dev/null || packages+=(runc podman)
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

# Debian has no TensorBoard. The part that writes logs needs only what Debian does have.
if [[ ${1:-} == --test && ! -d .deps/python/tensorboard ]]; then
  /usr/bin/python3 -m pip install --quiet --root-user-action=ignore --no-deps \
    --target .deps/python tensorboard==2.14.1
fi

# Nor has it Transformers. This release works with Debian 12's PyTorch.
if [[ ${1:-} == --test && ! -d .deps/transformers/transformers ]]; then
  /usr/bin/python3 -m pip install --quiet --root-user-action=ignore --no-deps \
    --target .deps/transformers transformers==4.30.2 accelerate==0.20.3 \
    huggingface-hub==0.15.1 safetensors==0.3.1 tokenizers==0.13.3
fi

# Debian has no S3 server and no Kubernetes, so only conda-forge can supply those.
if [[ ${1:-} == --test ]]; then
  wanted=(containerd crun)
  if command -v micromamba >/dev/null; then
    wanted+=(kubelet helm)
    if [[ ! -x .deps/s3/bin/minio ]]; then
      echo "Fetching MinIO"
      micromamba create --yes --quiet --prefix "$PWD/.deps/s3" --channel conda-forge minio-server >/dev/null
    fi
  elif [[ ! -x .deps/s3/bin/minio ]]; then
    echo "Without micromamba, the tests that need MinIO or Kubernetes are skipped." >&2
  fi
  for program in "${wanted[@]}"; do
    if [[ ! -x .deps/engines/bin/$program ]]; then
      echo "Fetching the container engines"
      tools/setup/fetch-engines.sh .deps/engines
    fi
  done
fi

# Installing its packages would add users, and start its servers.
if [[ ${1:-} == --test && ! -x .deps/slurm/usr/sbin/slurmctld-wlm ]]; then
  echo "Fetching Slurm"
  (
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    (cd "$work" && apt-get download -qq -o "APT::Sandbox::User=$(id -un)" \
      slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 libnuma1)
    for package in "$work"/*.deb; do dpkg -x "$package" "$work/root"; done
    mv -T "$work/root" .deps/slurm
  )
fi

# Installing the whole package would start a Prometheus server.
if [[ ${1:-} == --test ]] && ! command -v promtool >/dev/null; then
  echo "Installing /usr/local/bin/promtool"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  (cd "$work" && apt-get download -qq -o "APT::Sandbox::User=$(id -un)" prometheus)
  dpkg -x "$work"/prometheus_*.deb "$work"
  "${as_root[@]}" install "$work/usr/bin/promtool" /usr/local/bin/
fi
