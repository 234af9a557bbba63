#!/usr/bin/env bash
# Unpacks Debian 14's CRIU and its libraries into DIR, as a relocatable DIR/criu, without touching
# the system's apt state. Debian 12's CRIU 3.17 cannot run on current kernels, and Debian 13's 4.1
# cannot dump a TCP or UDP socket from Linux 6.16 on.
set -euo pipefail

dest=${1:?usage: fetch-criu.sh DIR}
version=4.2.1  # the one that ckpt is tested with; any Debian revision of it will do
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
printf 'Package: criu\nPin: version %s-*\nPin-Priority: 999\n\nPackage: criu\nPin: version *\nPin-Priority: -1\n' \
  "$version" >"$work/preferences"
if ! "${apt[@]}" -o "Dir::Etc::Preferences=$work/preferences" \
  install --yes --download-only --no-install-recommends criu base-files >/dev/null; then
  echo "fetch-criu: $mirror has no CRIU $version. Set DEBIAN_MIRROR to a date of" \
    "snapshot.debian.org that has it, or install CRIU 4.2 or newer yourself." >&2
  exit 1
fi
for package in "$work"/cache/archives/*.deb; do dpkg -X "$package" "$work/root" >"$package.files"; done

libraries=$work/root/usr/lib/x86_64-linux-gnu
loader=$libraries/ld-linux-x86-64.so.2
cp "$work/root/usr/sbin/criu" "$loader" "$work/out/lib/"
"$loader" --library-path "$libraries" --list "$work/out/lib/criu" |
  awk '$2 == "=>" && $1 !~ /ld-linux/ { print $3 }' | xargs cp -L -t "$work/out/lib"

# Each file's copyright notice, the licences that those refer to, and where the source is.
licenses=$work/out/licenses
mkdir "$licenses"
cp -rL "$work/root/usr/share/common-licenses" "$licenses/"
echo "Each file comes unchanged from a Debian package, whose complete source is at the address beside it." \
  >"$licenses/SOURCES"
for file in "$work"/out/lib/*; do
  list=$(grep -lE "^\./usr/(sbin|lib/x86_64-linux-gnu)/${file##*/}( |$)" "$work"/cache/archives/*.files)
  # shellcheck disable=SC2016  # dpkg-deb expands these
  read -r package source < <(dpkg-deb --show \
    --showformat '${Package} ${source:Package}/${source:Version}\n' "${list%.files}")
  cp -L "$work/root/usr/share/doc/$package/copyright" "$licenses/$package"
  echo "${file##*/} $package https://snapshot.debian.org/package/$source/" >>"$licenses/SOURCES"
done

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
