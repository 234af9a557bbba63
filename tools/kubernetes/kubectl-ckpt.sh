#!/usr/bin/env bash
# A plugin for kubectl: install it on the PATH as kubectl-ckpt.
set -euo pipefail
usage="usage: kubectl ckpt save NAMESPACE/POD[/CONTAINER] LOCATION [OPTION OF ckpt save...]"
fail() { echo "kubectl ckpt: $1" >&2 && exit "$2"; }

[[ ${1:-} == save && $# -ge 3 && $2 =~ ^([a-z0-9][a-z0-9-]*)/([a-z0-9][a-z0-9.-]*)(/([a-z0-9-]+))?$ ]] ||
  fail "$usage" 2
namespace=${BASH_REMATCH[1]} pod=${BASH_REMATCH[2]} container=${BASH_REMATCH[4]}
status=${container:+"?(@.name==\"$container\")"}
found=$(kubectl get pod "$pod" --namespace "$namespace" \
  --output "jsonpath={.spec.nodeName} {.status.containerStatuses[${status:-*}].containerID}")
read -r node id others <<<"$found"
[[ -n $id ]] || fail "$2 is not running" 3
[[ -z $others ]] || fail "$2 has several containers; name one, as in $2/CONTAINER" 2

agent=$(kubectl get pods --namespace ckpt --selector app=ckpt --field-selector "spec.nodeName=$node" --output name)
[[ -n $agent ]] || fail "ckpt is not installed on the node $node" 3
# shellcheck disable=SC2016  # the pod's shell expands these
exec kubectl exec --namespace ckpt "${agent%%$'\n'*}" -- sh -c 'PATH=$PATH:/usr/bin:/usr/sbin exec nsenter -t 1 -m -u -i -n -- "$@"' - \
  /opt/ckpt-node/libexec/ckpt/bin/ckpt-runtime save "${id#*://}" "${@:3}"
