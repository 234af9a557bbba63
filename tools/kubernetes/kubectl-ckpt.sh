#!/usr/bin/env bash
# A plugin for kubectl: install it on the PATH as kubectl-ckpt.
set -euo pipefail
usage="usage: kubectl ckpt save [-n NAMESPACE] [-c CONTAINER] POD LOCATION [OPTION OF ckpt save...]
       kubectl ckpt list [-n NAMESPACE] [--node NODE] [--json]"
fail() { echo "kubectl ckpt: $1" >&2 && exit "$2"; }

namespace='' container='' node='' words=()
while (($# > 0)); do
  case $1 in
  -h | --help) echo "$usage" && exit ;;
  -n=* | --namespace=* | --container=* | --node=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
  -n?*) set -- -n "${1#-n}" "${@:2}" && continue ;;
  -n | --namespace) namespace=${2:-} ;;
  -c | --container) container=${2:-} ;;
  --node) node=${2:-} ;;
  *) words+=("$1") && shift && continue ;;
  esac
  [[ -n ${2:-} ]] || fail "$1 needs a value" 2
  shift 2
done
set -- ${words[@]+"${words[@]}"}
: "${namespace:=$(kubectl config view --minify --output 'jsonpath={..namespace}')}" "${namespace:=default}"

label='[a-z0-9][a-z0-9-]*'
if [[ ${1:-} == save && $# -ge 3 ]]; then
  target=$2
  [[ $target == */* ]] || target=$namespace/$target
  [[ $target${container:+/$container} =~ ^($label)/([a-z0-9][a-z0-9.-]*)(/($label))?$ ]] || fail "$usage" 2
  status=${BASH_REMATCH[4]:+"?(@.name==\"${BASH_REMATCH[4]}\")"}
  found=$(kubectl get pod "${BASH_REMATCH[2]}" --namespace "${BASH_REMATCH[1]}" \
    --output "jsonpath={.spec.nodeName} {.status.containerStatuses[${status:-*}].containerID}")
  read -r node id others <<<"$found"
  [[ -n $id ]] || fail "$2 is not running" 3
  [[ -z $others ]] || fail "$2 has several containers; name one with -c" 2
  set -- save "${id#*://}" "${@:3}"
elif [[ ${1:-} == list && $namespace =~ ^$label$ ]]; then
  set -- list "$namespace" "${@:2}"
else
  fail "$usage" 2
fi

home=${CKPT_NAMESPACE:-ckpt}
agent=$(kubectl get pods --namespace "$home" --selector app=ckpt --output name \
  --field-selector "status.phase=Running${node:+,spec.nodeName=$node}")
[[ -n $agent ]] || fail "ckpt does not run in the namespace $home${node:+ on the node $node}" 3

# The node learns that kubectl has gone only from the end of its input. This FIFO never has any.
directory=$(mktemp -d)
mkfifo "$directory/lifeline"
exec <>"$directory/lifeline"
rm -r "$directory"
exec kubectl exec --stdin --namespace "$home" "${agent%%$'\n'*}" -- /node.sh call "$@"
