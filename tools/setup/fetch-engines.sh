#!/usr/bin/env bash
# Puts Debian 14's containerd into DIR, for the tests. With micromamba it adds Kubernetes from
# conda-forge, and a runc and a podman that are newer than Debian 12's.
set -euo pipefail
dest=$(realpath -m "${1:?usage: fetch-engines.sh DIR}")

if command -v micromamba >/dev/null; then
  # It takes no directory that holds other files, as after a run without it.
  rm -f "$dest"/bin/{containerd,containerd-shim-runc-v2,ctr}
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
(cd "$work" && "${apt[@]}" update && "${apt[@]}" download containerd)
dpkg -x "$work"/containerd_*.deb "$work/root"
install -D -t "$dest/bin" "$work"/root/usr/bin/{containerd,containerd-shim-runc-v2,ctr}
