#!/usr/bin/env bash
# Builds the last release's ckpt from this repository's history, for tests/e2e/test_compatibility.py.
# The build is kept in .deps/releases/COMMIT, and .deps/releases/last points to it.
# If CKPT_RELEASE names a build or install tree of the release, the test uses that instead.
set -euo pipefail
cd "$(dirname "$0")/../.."

commit=e669448a52c1a21d58915ff2feb1e04b6803e500 # format 2, tracker protocol 1
release=$PWD/.deps/releases/$commit

fail() {
  echo "build-release: $*" >&2
  exit 1
}

if [[ -n ${CKPT_RELEASE:-} ]]; then
  [[ -x $CKPT_RELEASE/bin/ckpt ]] || fail "CKPT_RELEASE is $CKPT_RELEASE, which has no bin/ckpt."
  exit 0
fi

if [[ ! -e $release/complete ]]; then
  tools/setup/install-deps.sh
  # The tests run as root, often in a checkout that belongs to someone else.
  git=(git -c "safe.directory=$(pwd -P)")
  if ! "${git[@]}" cat-file -e "$commit^{commit}" 2>/dev/null; then
    remedy="Work in a full git clone"
    if [[ $("${git[@]}" rev-parse --is-shallow-repository 2>/dev/null) == true ]]; then
      remedy="This clone is shallow: run 'git fetch --unshallow'"
    fi
    fail "the last release, commit ${commit:0:7}, is not in the history here." \
      "$remedy, or set CKPT_RELEASE to a build or install tree of that release."
  fi

  echo "Building the last release, commit ${commit:0:7}"
  # The files get the commit's date, so a build that was interrupted goes on where it stopped.
  mkdir -p "$release/source"
  "${git[@]}" archive "$commit" | tar -x --no-same-owner -C "$release/source"
  cmake -S "$release/source" -B "$release/build" -G Ninja --log-level=WARNING \
    -DBUILD_TESTING=OFF -DCMAKE_CXX_FLAGS_RELEASE="-O0 -w" -DCKPT_BUNDLED_CRIU="$PWD/.deps/criu" \
    -DCMAKE_PROJECT_INCLUDE="$PWD/tools/setup/quick-build.cmake" >/dev/null
  cmake --build "$release/build" --parallel "$(nproc)" --target ckpt >"$release/build.log" ||
    fail "the build failed: $(tail -n 40 "$release/build.log")"

  for library in core/agent/libckpt_agent.so lib/ckpt/libckpt_tracker.so; do
    extra=$(readelf --dynamic "$release/build/$library" |
      awk '/NEEDED/ && !/libc\.so|ld-linux/ { print $NF }')
    [[ -z $extra ]] || fail "$library must depend on libc alone, but this build needs $extra."
  done
  touch "$release/complete"
fi
ln -sfn "$commit/build" .deps/releases/last
