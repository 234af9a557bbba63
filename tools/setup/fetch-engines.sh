#!/usr/bin/env bash
# Puts Debian 14's containerd and crun into DIR, for the tests. With micromamba it adds Kubernetes from
# conda-forge, and a runc and a podman that are newer than Debian 12's.
set -euo pipefail
dest=$(realpath -m "${1:?usage: fetch-engines.sh DIR}")

if command -v micromamba >/dev/null; then
  # It takes no directory that holds other files, as after a run without it.
  rm -rf "$dest"/bin/{containerd,containerd-shim-runc-v2,ctr,crun} "$dest/crun"
  [[ ! -d $dest/bin ]] || rmdir --ignore-fail-on-non-empty "$dest/bin" "$dest"
  micromamba create --yes --quiet --prefix "$dest" --channel conda-forge \
    kubernetes-{server,node,client}=1.34.3 kubernetes-helm etcd runc cni-plugins podman >/dev/null
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,empty}
# shellcheck disable=SC2016  # apt expands $(REPO_URI), not the shell
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" >"$work/sources.list"
apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)"
  -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/empty")
(cd "$work" && "${apt[@]}" update && "${apt[@]}" download containerd crun \
  lib{c6,criu2,protobuf-c1,blake3-0,cap2,json-c5,seccomp2,systemd0})
for package in "$work"/*.deb; do dpkg -x "$package" "$work/root"; done
install -D -t "$dest/bin" "$work"/root/usr/bin/{containerd,containerd-shim-runc-v2,ctr}

# The crun of Debian 12 and of conda-forge cannot checkpoint, and this one needs its own C library.
install -D -t "$dest/crun" "$work"/root/usr/bin/crun "$work"/root/usr/lib/x86_64-linux-gnu/*.so.*
cat >"$dest/bin/crun" <<'LAUNCHER'
#!/bin/sh
lib=${0%/*}/../crun
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$lib/crun" "$@"
LAUNCHER
chmod +x "$dest/bin/crun"
