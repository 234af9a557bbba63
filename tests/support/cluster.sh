#!/usr/bin/env bash
# Runs COMMAND as root on a node of a throwaway Kubernetes cluster, with KUBECONFIG set and kubectl, ctr and runc on
# PATH, and exits with its status. The node has its own network (no way out), mounts, PIDs, cgroups and boot ID; writes
# to /etc, /opt, /usr/local, /run, /dev/shm and /var/{cache,lib,log,tmp} vanish with it. Logs are in $CLUSTER_DIR. It
# has the image localhost/busybox:test and the archives in $CLUSTER_IMAGES, and no DNS or Services but the API's own.
# containerd reads /etc/containerd/conf.d/*.toml, and comes back when it is ended. Tried on cgroup v1 only.
# The node is "node". With CLUSTER_JOIN set to its $CLUSTER_DIR, another call from outside adds the node "second".
set -euo pipefail
: "${1:?usage: cluster.sh COMMAND [ARGUMENT...]}"
project=$(realpath "$(dirname "$0")/../..")
tools=$project/.deps/engines
: "${CLUSTER_JOIN:=}"

if [[ $$ != 1 || -z ${CLUSTER_DIR:-} ]]; then
  dir=$(mktemp -d) groups=() child=
  # shellcheck disable=SC2317  # called by the trap
  tear_down() {
    [[ -z $child ]] || { kill -KILL "$child" && wait "$child"; } 2>/dev/null || true
    for _ in {1..100}; do # A paused container dies only once it is thawed.
      for group in "${groups[@]}"; do
        find "$group" -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} \; 2>/dev/null || true
        find "$group" -depth -type d -delete 2>/dev/null || true
      done
      if [[ $(ls -d "${groups[@]}" 2>/dev/null) == /* ]]; then sleep 0.1; else break; fi
    done
    rm -rf --one-file-system "$dir"
  }
  trap tear_down EXIT
  findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS >"$dir/cgroups"
  while read -r target _ options; do # Below our own cgroups, so that their limits still hold.
    own=$target$(awk -F: -v o="$options," 'index(o, "," $2 ",") || !$1 { print $3; exit }' /proc/self/cgroup)
    group=$own/cluster-${dir##*/}
    mkdir "$group" && groups+=("$group")
    [[ $options != *cpuset* ]] || cp "$own"/cpuset.{cpus,mems} "$group"
  done <"$dir/cgroups"
  (for group in "${groups[@]}"; do echo 0 >"$group/cgroup.procs"; done
    [[ -z $CLUSTER_JOIN ]] || exec 3<"$CLUSTER_JOIN/network" # Our own /proc will not show it.
    exec env --default-signal=INT,QUIT "CLUSTER_DIR=$dir" setpriv --pdeathsig KILL \
      unshare --net --mount-proc --pid --uts --ipc --cgroup --kill-child bash "$0" "$@") <&0 &
  child=$! status=0
  ln -s "/proc/$child/ns/net" "$dir/network"
  wait "$child" || status=$?
  child=
  exit "$status"
fi

dir=$CLUSTER_DIR first=${CLUSTER_JOIN:-$CLUSTER_DIR} name=node address=10.96.0.1 subnet=10.88.0.0/24
[[ -z $CLUSTER_JOIN ]] || name=second address=10.96.0.2 subnet=10.88.1.0/24
export PATH=$tools/bin:$PATH KUBECONFIG=$first/kubeconfig KUBECACHEDIR=$dir/cache
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
start() { "$@" </dev/null >>"$dir/$1.log" 2>&1 & disown; }
await() {
  for _ in {1..150}; do if "$@" &>/dev/null; then return; else sleep 1; fi; done
  tail -n 8 "$dir"/*.log >&2 && echo "cluster: gave up waiting for: $*" >&2 && exit 125
}

mount -t sysfs sysfs /sys && mount -t tmpfs tmpfs /sys/fs/cgroup && mount -t tmpfs tmpfs /dev/shm
while read -r target type options; do mount -m -t "$type" -o "$options" "$type" "$target"; done <"$dir/cgroups"
for path in /etc /opt /usr/local /run /var/{cache,lib,log,tmp}; do
  mkdir -p "$dir"/{upper,scratch}"$path"
  if [[ $path == /run || $path == /var/* ]]; then mount --bind "$dir/upper$path" "$path"; else
    mount -t overlay -o "lowerdir=$path,upperdir=$dir/upper$path,workdir=$dir/scratch$path" overlay "$path"; fi
done
# The kubelet would set these for the whole machine, so it is shown files that already hold what it wants.
# The boot ID is there because ckpt tells hosts apart by it.
for pair in vm/{overcommit_memory=1,panic_on_oom=0} kernel/{panic=10,panic_on_oops=1} \
  kernel/keys/root_max{keys=1000000,bytes=25000000} "kernel/random/boot_id=$(</proc/sys/kernel/random/uuid)"; do
  echo "${pair#*=}" >"$dir/${pair##*/}" && mount --bind "$dir/${pair##*/}" "/proc/sys/${pair%=*}"
done
mount --make-rshared / && hostname "$name" && ip link set lo up && ip address add "$address/32" dev lo

# Both settings for OOM scores, here and for the kubelet, are for machines whose root lacks CAP_SYS_RESOURCE.
mkdir -p /etc/containerd/conf.d /etc/cni/net.d
echo '{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "'"$subnet"'"}}]}' >/etc/cni/net.d/00-pods.conflist
printf '%s\n' 'version = 3' 'imports = ["/etc/containerd/conf.d/*.toml"]' '[plugins."io.containerd.cri.v1.images"]' \
  'pinned_images.sandbox = "localhost/busybox:test"' '[plugins."io.containerd.cri.v1.runtime"]' \
  'restrict_oom_score_adj = true' "cni.bin_dirs = ['$tools/lib/cni']" >/etc/containerd/config.toml
while :; do env --default-signal containerd || sleep 0.5; done </dev/null >"$dir/containerd.log" 2>&1 &

if [[ -z $CLUSTER_JOIN ]]; then
  start etcd --data-dir "$dir/etcd" --{listen,advertise}-client-urls=http://127.0.0.1:2379
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=node -addext subjectAltName=IP:10.96.0.1 -keyout "$dir/key" \
    -out "$dir/cert" 2>/dev/null
  export CLUSTER_TOKEN
  CLUSTER_TOKEN=$(openssl rand -hex 16) && echo "$CLUSTER_TOKEN,admin,admin,system:masters" >"$dir/tokens"
  echo "{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
    clusters: [{name: c, cluster: {server: 'https://10.96.0.1', certificate-authority: $dir/cert}}],
    users: [{name: u, user: {token: '$CLUSTER_TOKEN'}}]}" | sed '1i---' >"$KUBECONFIG"
  start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 10.96.0.1 --secure-port 443 \
    --service-cluster-ip-range 10.96.0.0/24 --tls-cert-file "$dir/cert" --tls-private-key-file "$dir/key" \
    --service-account-{,signing-}key-file="$dir/key" --service-account-issuer https://10.96.0.1 --allow-privileged \
    --token-auth-file "$dir/tokens" --authorization-mode RBAC --kubelet-preferred-address-types InternalIP
  "$project/tools/kubernetes/pack-image.sh" "$dir/image" localhost/busybox:test "$dir/busybox.tar"
  await kubectl get --raw /readyz
  start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file "$dir/key" --root-ca-file "$dir/cert" --flex-volume-plugin-dir "$dir/flex"
  start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
else
  # The kernel takes its time to remove the link of an earlier node.
  nsenter --net=/proc/self/fd/3 ip link delete "$name" 2>/dev/null || true
  ip link add node type veth peer name "$name" netns /proc/self/fd/3
  ip link set node up && ip route add default via 10.96.0.1 dev node onlink
  nsenter --net=/proc/self/fd/3 sh -ec "ip link set $name up; ip route add $address dev $name
    ip route add $subnet via $address"
fi
# Before the kubelet starts, which would back off from a pod whose image is missing.
for archive in "$first/busybox.tar" ${CLUSTER_IMAGES:-}; do await ctr -n k8s.io images import "$archive"; done
echo "{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, failSwapOn: false, oomScoreAdj: 0,
  protectKernelDefaults: true, makeIPTablesUtilChains: false, resolvConf: '', imageGCHighThresholdPercent: 100,
  evictionHard: {memory.available: 1Mi}, volumePluginDir: /var/lib/kubelet/volume-plugins,
  authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}, authorization: {mode: AlwaysAllow}}" |
  sed '1i---' >"$dir/kubelet.yaml"
start kubelet --config "$dir/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip "$address"
await kubectl wait --for condition=Ready "node/$name" --timeout 0
await kubectl get serviceaccount/default configmap/kube-root-ca.crt
"$@"
