#!/usr/bin/env bash
# usage: pack-image.sh ROOT NAME FILE
# Adds BusyBox to the directory ROOT, and writes that as an image that any engine can import.
set -euo pipefail
root=${1:?usage: pack-image.sh ROOT NAME FILE} name=$2 file=$3

if [[ ! -e /usr/share/doc/busybox-static/copyright ]] || ! command -v jq >/dev/null; then
  echo "An image needs BusyBox and jq. Install them with: apt install busybox-static jq" >&2
  exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$root"/{bin,tmp,usr/share/doc/busybox}
chmod 755 "$root"
chmod 1777 "$root/tmp"
cp /bin/busybox "$root/bin"
cp /usr/share/doc/busybox-static/copyright "$root/usr/share/doc/busybox"
for program in $(/bin/busybox --list); do [[ -e $root/bin/$program ]] || ln -s busybox "$root/bin/$program"; done

tar --directory "$root" --owner 0 --group 0 --create --file "$work/layer.tar" .
digest=$(sha256sum <"$work/layer.tar")
jq -n --arg layer "sha256:${digest%% *}" '{architecture: "amd64", os: "linux",
  config: {Env: ["PATH=/bin"], Cmd: ["sleep", "inf"]}, rootfs: {type: "layers", diff_ids: [$layer]}}' \
  >"$work/config.json"
jq -n --arg name "$name" '[{Config: "config.json", RepoTags: [$name], Layers: ["layer.tar"]}]' >"$work/manifest.json"
tar --directory "$work" --create --file - manifest.json config.json layer.tar >"$file"
