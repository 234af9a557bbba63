#!/usr/bin/env bash
# Unpacks Debian 14's CRIU and its libraries into DIR, as a relocatable DIR/criu, without touching
# the system's apt state. Debian 12's CRIU 3.17 cannot run on current kernels, and Debian 13's 4.1
# cannot dump a TCP or UDP socket from Linux 6.16 on.
set -euo pipefail

dest=${1:?usage: fetch-criu.sh DIR}
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
# shellcheck disable=SC2016  # apt expands $(REPO_URI), not the shell
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
if [[ -z $mirror ]]; then
  echo "fetch-criu: apt knows no Debian mirror here. Install CRIU 4.2 or newer yourself," \
    "or set DEBIAN_MIRROR to a Debian mirror's URL." >&2
  exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,cache/archives/partial,empty,root,out/lib}
touch "$work/status"
echo "deb [signed-by=$keyring] $mirror ${DEBIAN_SUITE:-forky} main" >"$work/sources.list"
apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::State::Status=$work/status"
  -o "Dir::Cache=$work/cache" -o "Dir::Etc::SourceList=$work/sources.list"
  -o "Dir::Etc::SourceParts=$work/empty" -o "APT::Sandbox::User=$(id -un)"
  -o Debug::NoLocking=1 -o Acquire::Languages=none)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends criu >/dev/null
for package in "$work"/cache/archives/*.deb; do dpkg -x "$package" "$work/root"; done

libraries=$work/root/usr/lib/x86_64-linux-gnu
loader=$libraries/ld-linux-x86-64.so.2
cp "$work/root/usr/sbin/criu" "$loader" "$work/out/lib/"
"$loader" --library-path "$libraries" --list "$work/out/lib/criu" |
  awk '$2 == "=>" && $1 !~ /ld-linux/ { print $3 }' | xargs cp -L -t "$work/out/lib"
cp "$work/root/usr/share/doc/criu/copyright" "$work/out/"
cat >"$work/out/criu" <<'LAUNCHER'
#!/bin/sh
# The library path is an argument, not a variable, so that CRIU's children do not inherit it.
lib=${0%/*}/lib
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$lib/criu" "$@"
LAUNCHER
chmod +x "$work/out/criu"
"$work/out/criu" --version

mkdir -p "$dest"
cp -a "$work/out/." "$dest/"
