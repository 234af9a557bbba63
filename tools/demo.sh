#!/usr/bin/env bash
# Sets up and builds ckpt, then saves a sample job, ends it, restores it and shows that it goes on.
set -euo pipefail
cd "$(dirname "$0")/.."
((EUID == 0)) || exec sudo "$0"

tools/build.sh ckpt sample_job
PATH=$PWD/build/release/bin:$PATH
work=$(mktemp -d /var/tmp/ckpt-demo-XXXXXX)
log=$work/job.log
pid=
trap '[[ -z $pid ]] || kill "$pid" 2>/dev/null; rm -rf "$work"' EXIT

show() {
  echo "\$ $*"
  "$@"
}

await_line() {
  for _ in {1..600}; do
    if grep -q "$1" "$log"; then return; fi
    sleep 0.1
  done
  echo "demo: the job never printed \"$1\":" >&2
  tail "$log" >&2
  exit 1
}

echo
sample_job </dev/null >"$log" 2>&1 &
pid=$!
disown
await_line "beat 5"
if grep -q "ready on the GPU" "$log"; then
  echo "The sample job, process $pid, holds 1 GiB on the GPU and counts there."
else
  echo "There is NO USABLE GPU here, so the sample job, process $pid, has host memory only."
fi

show ckpt save --pid "$pid" --to "$work/snap" --stop
echo "The job is gone. Its last line was: $(tail -n 1 "$log")"
lines=$(wc -l <"$log")
show ckpt restore --from "$work/snap"
kill -USR1 "$pid"
await_line "check"
echo "The job is back. It went on with:   $(sed -n "$((lines + 1))p" "$log")"
echo "It checked every byte it holds:     $(grep check "$log")"
grep -q "check passed" "$log"
