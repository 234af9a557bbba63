#!/usr/bin/env bash
# usage: fuzz.sh [SECONDS [TARGET...]]
# Runs each libFuzzer target for SECONDS (default 600), as many at once as there are cores.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-600}
targets=("${@:2}")
((${#targets[@]} > 0)) || targets=(manifest index codec pack ring arbiter criu text frame s3 encrypted container group)

tools/setup/install-deps.sh --fuzz
cmake --preset fuzz --log-level=WARNING >/dev/null
cmake --build build/fuzz --parallel "$(nproc)" --target fuzz

golden=tests/golden/format-1
corpus=build/fuzz/corpus
for target in "${targets[@]}"; do mkdir -p "$corpus/$target"; done
seed() { [[ ! -d $corpus/$1 ]] || head -c 20000 "$2" >"$corpus/$1/seed"; }
seed manifest "$golden/manifest.json"
seed index "$golden"/*.index
seed pack "$golden"/*.pack
seed codec "$golden"/*.pack
seed container <(echo '{"*": {"locations": ["/a/{namespace}"], "env": {"CKPT_ENCRYPT_KEY": "/k"}}}')
seed frame <(echo '{"verb":"get","name":"a","offset":1,"location":{"pack":0,"bytes":0,"offset":0},
  "arrival":{"id":"","gpus":[""]},"outcome":0,"blockers":[{"message":"","remedy":""}]}')
seed group <(echo '{"operation":1,"memo":{"step":"vote","rank":1,"text":"","failure":null},"order":{
  "kind":"start","addresses":[""],"snapshot":1,"frugal":false},"refusal":null,"farewell":null,
  "application":null,"end":{"status":0,"told":false},"death":null,"notice":false}')
seed s3 <(echo '<ListBucketResult><IsTruncated>true</IsTruncated><Contents><Key>a</Key><Size>1</Size>
  <LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents><CommonPrefixes><Prefix>b/</Prefix>
  </CommonPrefixes><NextContinuationToken>c</NextContinuationToken></ListBucketResult>')

# shellcheck disable=SC2016  # the inner shell expands these
printf '%s\n' "${targets[@]}" | xargs -P "$(nproc)" -n 1 sh -c '
  log=build/fuzz/$2.log
  CKPT_FUZZ=$2 build/fuzz/bin/fuzz -max_total_time="$0" -max_len=20000 -timeout=60 \
    -artifact_prefix="build/fuzz/$2-" "$1/$2" >"$log" 2>&1 || { tail -n 60 "$log"; exit 1; }
  echo "$2: $(tail -n 1 "$log")"' "$seconds" "$corpus"
