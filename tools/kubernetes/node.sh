#!/bin/sh
# usage: node.sh install|remove|call ARGUMENT...
# Runs in the DaemonSet's pod. Puts ckpt on the node and tells containerd of it, or undoes that.
# containerd reads each change on trial first, and gets its former settings back if it does not return.
set -eu
host=/proc/1/root
# k3s and RKE2 write containerd's settings themselves, and run it as their child.
rancher=
for name in k3s rke2; do
  if [ -e $host/var/lib/rancher/$name/agent/etc/containerd/config.toml ] && [ -d $host/run/k3s/containerd ]; then
    rancher=/var/lib/rancher/$name/agent/etc/containerd
  fi
done
imported=${rancher:+$rancher/config-v3.toml.d}
: "${imported:=/etc/containerd/conf.d}"
drop_in=$host$imported/ckpt.toml
service=containerd
helpers=/opt/ckpt-node/libexec/ckpt/bin
# Both are on the node. The second outlasts a pod that is killed while containerd restarts.
scratch=/run/ckpt-node.trial
undo=$host/run/ckpt-node.undo
busybox=/proc/$$/root/bin/busybox
patience=${CKPT_CONTAINERD_SECONDS:-60}
unused_seconds=${CKPT_KEEP_UNUSED_SECONDS:-604800}
account=/var/run/secrets/kubernetes.io/serviceaccount
uses=$host/var/lib/ckpt-node/uses

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

tidy() { rm -rf "$host$scratch" $host/opt/ckpt-new; }

idle() {
  tidy
  trap 'exit 0' TERM
  sleep inf &
  wait
  exit
}

on_node() {
  PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    /bin/timeout "$patience" /bin/nsenter -t 1 -m -n -- "$@"
}

# Gives the node's file $1 the standard input, in one step.
put_file() { cat >"$host$1-new" && mv "$host$1-new" "$host$1"; }

# The runtime asks the API server as this pod, whose token the kubelet renews.
share_account() {
  [ -d $account ] || return 0
  mkdir -p $host/etc/ckpt/api
  put_file /etc/ckpt/api/token <$account/token
  put_file /etc/ckpt/api/ca.crt <$account/ca.crt
  case $KUBERNETES_SERVICE_HOST in *:*) server="[$KUBERNETES_SERVICE_HOST]" ;; *) server=$KUBERNETES_SERVICE_HOST ;; esac
  echo "https://$server:$KUBERNETES_SERVICE_PORT" | put_file /etc/ckpt/api/address
}

sweep() {
  for space in "$uses"/*; do
    [ ! -d "$space" ] || on_node $helpers/ckpt-runtime sweep "${space##*/}" "$unused_seconds" || true
  done
}

serve() {
  tidy
  trap 'exit 0' TERM
  while :; do
    share_account
    { sweep && sleep $((unused_seconds < 480 ? unused_seconds / 8 : 60)); } &
    wait $!
  done
}

# For `kubectl ckpt`. At the end of its input, ckpt undoes what it has begun.
call() {
  exec 3<&0
  PATH=$PATH:/usr/bin:/usr/sbin nsenter -t 1 -m -u -i -n -- $helpers/ckpt-runtime "$@" 3<&- &
  work=$!
  { while read -r _; do :; done && kill $work; } <&3 >/dev/null 2>&1 &
  lifeline=$! status=0
  wait $work || status=$?
  kill $lifeline 2>/dev/null || true
  exit $status
}

containerd_pid() {
  for one in $(pidof containerd); do
    # The containerd of a pod has other PIDs, and Docker's own serves no kubelet.
    [ "$(readlink "/proc/$one/ns/pid")" = "$(readlink /proc/1/ns/pid)" ] || continue
    grep -qs /docker/containerd/ "/proc/$one/cmdline" || echo "$one"
  done | sort -n | head -n 1
}

# The value that containerd was started with for the option of these two names, or the third argument.
option() {
  awk -v long="$1" -v short="$2" -v value="$3" '
    is_next { value = $0; is_next = 0; next }
    $0 ~ "^--?(" long "|" short ")$" { is_next = 1 }
    sub("^--?(" long "|" short ")=", "") { value = $0 }
    END { print value }' /tmp/containerd.cmdline
}

find_containerd() {
  pid=$(containerd_pid)
  # The kubelet starts this again once containerd runs.
  [ -n "$pid" ] || [ ! -d $undo ] || roll_back
  [ -n "$pid" ] || fail "containerd does not run on this node. Keep the DaemonSet off it with a nodeSelector."
  program=$(readlink "/proc/$pid/exe")
  program=${program% (deleted)}
  tr '\0' '\n' <"/proc/$pid/cmdline" >/tmp/containerd.cmdline
  # k3s is all its programs in one file, and they hide their arguments.
  [ "${program##*/}" != k3s ] || program=${program%/*}/containerd
  config=$(option config c "${rancher:-/etc/containerd}/config.toml")
  main=$pid
  if [ -n "$rancher" ]; then
    main=$(awk '$1 == "PPid:" { print $2 }' "/proc/$pid/status")
    service=$(sed -n 's|.*/\([^/]*\)\.service$|\1|p' "/proc/$main/cgroup" | head -n 1)
    has_systemd || fail "ckpt can restart the containerd of k3s or RKE2 only through systemd."
  fi
  case $config in /*) ;; *) config=$(readlink "/proc/$pid/cwd")/$config ;; esac
}

# All that containerd would have as its settings, if the file $1 were the drop-in. With "", there is none.
settings_with() {
  rm -rf "$host$scratch/conf.d"
  cp -a "$host$imported" $host$scratch/conf.d
  rm -f $host$scratch/conf.d/ckpt.toml
  [ -z "$1" ] || cp "$1" $host$scratch/conf.d/ckpt.toml
  # shellcheck disable=SC2016  # the inner shell expands these
  on_node "$busybox" unshare -m "$busybox" sh -c '"$1" mount --bind "$2" "$3" && exec "$4" --config "$5" config dump' - \
    "$busybox" $scratch/conf.d "$imported" "$program" "$config" 2>/tmp/complaint
}

# Each setting on a line that starts with its table. No quotes are left in names.
flattened() {
  awk '{ sub(/^ +/, "") } /^\[/ { gsub(/[]["\047]/, ""); table = $0; next } NF { print table "." $0 }' "$1"
}

# Fills /tmp/base with the node's own settings.
read_base() {
  mkdir -p "$host$imported"
  settings_with "" >/tmp/dump ||
    fail "containerd cannot read its settings without ckpt's, so it was not restarted. Correct $config:" \
      "$(tail -n 3 /tmp/complaint)"
  flattened /tmp/dump >/tmp/base
}

write_drop_in() {
  plugin=io.containerd.cri.v1.runtime
  [ "$1" != 2 ] || plugin=io.containerd.grpc.v1.cri
  # The new runtime must manage cgroups as the node's usual one does.
  usual=$(sed -n "s/.*\.containerd\.default_runtime_name = .\(.*\).$/\1/p" /tmp/base | head -n 1)
  systemd=false
  if grep -qFi ".runtimes.$usual.options.SystemdCgroup = true" /tmp/base; then systemd=true; fi
  cat >/tmp/ckpt.toml <<END
version = $1
[plugins."$plugin".containerd.runtimes.ckpt]
runtime_type = "io.containerd.runc.v2"
pod_annotations = ["ckpt/*"]
[plugins."$plugin".containerd.runtimes.ckpt.options]
BinaryName = "$helpers/ckpt-runtime"
SystemdCgroup = $systemd
END
}

# Leaves in /tmp/ckpt.toml a drop-in that adds the runtime and changes nothing else. Its version decides how
# containerd 2.0 to 2.2 read all the other files, and later ones refuse a version above the main file's.
choose_drop_in() {
  own=$(sed -n "s/^[^a-z#]*version[\"' ]*= *\([0-9]*\).*/\1/p" "$host$config" 2>/dev/null | head -n 1)
  problem=
  for version in $own 3 2; do
    write_drop_in "$version"
    if ! settings_with /tmp/ckpt.toml >/tmp/dump; then
      : "${problem:=containerd rejects the runtime of ckpt: $(tail -n 1 /tmp/complaint)}"
      continue
    fi
    flattened /tmp/dump >/tmp/merged
    # Only names are shown, since a value may be a registry's password.
    changed=$(sort /tmp/base /tmp/merged | uniq -u | grep -vF .runtimes.ckpt. | sed 's/ = .*//' | uniq | head -n 5)
    if [ -n "$changed" ]; then
      : "${problem:=The runtime of ckpt would change other settings. Give all the files of containerd one version: $changed}"
    elif grep -q "runtimes\.ckpt\.options\.BinaryName = .$helpers/" /tmp/merged; then
      return
    else
      : "${problem:=Add imports = [\"$imported/*.toml\"] to the top of $config on this node.}"
    fi
  done
  fail "$problem" "containerd was left as it is."
}

has_systemd() { [ -d $host/run/systemd/system ]; }

check_restart_is_safe() {
  has_systemd || return 0
  unit=$(on_node systemctl show --property MainPID,KillMode "$service") ||
    fail "systemd does not answer, so containerd was left as it is."
  if echo "$unit" | grep -vx "MainPID=$main" | grep -q ^MainPID=; then
    fail "This node's containerd is not systemd's $service.service, so ckpt cannot restart it."
  elif echo "$unit" | grep -qxE 'KillMode=(control-group|mixed)'; then
    fail "A restart of containerd would end this node's containers. Give $service.service KillMode=process."
  fi
}

# The plugins that work, or failing a ctr to ask, the socket. containerd runs on even if its CRI has failed.
working_parts() {
  address=$(sed -n "s/^\(grpc\|plugins.io.containerd.server.v1.grpc\)\.address = .\(.\+\).$/\2/p" /tmp/base | head -n 1)
  address=$(option address a "${address:-/run/containerd/containerd.sock}")
  if [ -x "$host${program%/*}/ctr" ]; then
    on_node "${program%/*}/ctr" --address "$address" --connect-timeout 2s --timeout 5s plugins list 2>/dev/null |
      awk '$NF == "ok" { print $1 "." $2 }'
  else
    awk -v address="$address" '$4 == "00010000" && $NF == address { print address }' /proc/1/net/unix
  fi
}

# Whether another containerd than the old has all that worked before, and keeps it for a few seconds.
comes_back() {
  deadline=$(($(date +%s) + patience)) steady=0 last=
  while [ "$(date +%s)" -lt $deadline ]; do
    sleep 0.5 || true
    now=$(containerd_pid)
    steady=$((steady + 1))
    if [ -z "$now" ] || [ "$now" = "$old" ] || [ "$now" != "$last" ] ||
      ! working_parts >/tmp/parts || [ ! -s /tmp/parts ] || grep -qvxFf /tmp/parts $undo/parts; then steady=0; fi
    last=$now
    [ $steady -lt 4 ] || return 0
  done
  return 1
}

# Running containers are not disturbed. `old` is then the containerd that is to go.
ask_for_restart() {
  old=$(containerd_pid)
  if has_systemd; then
    on_node systemctl reset-failed "$service" || true # after failures, systemd would refuse
    on_node systemctl restart --no-block "$service" || true
  elif [ -n "$old" ]; then
    kill "$old" || true
  fi
}

# For a node on which nothing starts containerd again. It must not stay in this pod's cgroups, or it ends with the pod.
start_as_before() {
  set --
  while IFS= read -r word; do set -- "$@" "$word"; done <$undo/command
  # shellcheck disable=SC2016  # the inner shell expands these
  nsenter -t 1 -m -n -u -i -- "$busybox" setsid "$busybox" sh -c '
    while IFS= read -r group; do echo $$ >"$group/cgroup.procs"; done <"$1/cgroups"
    umask 022 && cd "$2" && shift 2 && exec "$0" env -i "$@"' "$busybox" "${undo#"$host"}" "$(cat $undo/directory)" "$@" \
    </dev/null >>$host/var/log/containerd-ckpt.log 2>&1 &
}

note_way_back() {
  [ ! -d $undo ] || return 0
  mkdir $host$scratch/undo
  [ ! -e "$drop_in" ] || cp -p "$drop_in" $host$scratch/undo
  echo "$service" >$host$scratch/undo/service
  working_parts >$host$scratch/undo/parts
  [ -s $host$scratch/undo/parts ] || fail "containerd does not answer at $address, so it was left as it is."
  if ! has_systemd; then
    {
      tr '\0' '\n' <"/proc/$pid/environ" | sed -n /=/p
      echo "$program"
      tail -n +2 /tmp/containerd.cmdline
    } >$host$scratch/undo/command
    readlink "/proc/$pid/cwd" >$host$scratch/undo/directory
    find $host/sys/fs/cgroup -name cgroup.procs -exec grep -lx "$pid" {} + 2>/dev/null |
      sed "s|^$host||; s|/cgroup.procs$||" >$host$scratch/undo/cgroups
  fi
  mv $host$scratch/undo $undo
}

# Makes the file $1 the drop-in in one step, or with "" takes that away.
put_drop_in() {
  if [ -e "$1" ]; then
    cp "$1" "$drop_in-new" && sync "$drop_in-new" && mv "$drop_in-new" "$drop_in"
  else
    rm -f "$drop_in"
  fi
}

roll_back() {
  [ ! -e $undo/service ] || service=$(cat $undo/service)
  put_drop_in $undo/ckpt.toml
  ask_for_restart
  has_systemd && return
  sleep 5 || true
  [ -n "$(containerd_pid)" ] || start_as_before
}

change_drop_in() {
  if [ ! -d $undo ] && { cmp -s "$1" "$drop_in" || { [ -z "$1" ] && [ ! -e "$drop_in" ]; }; }; then return; fi
  check_restart_is_safe
  note_way_back
  # A handler, since the programs that we start would inherit a signal that is ignored.
  trap 'is_ending=true' TERM PIPE
  put_drop_in "$1"
  ask_for_restart
  if comes_back; then
    rm -r $undo
    [ -z "${is_ending:-}" ] || exit 1
    trap - TERM PIPE
    return
  fi
  roll_back
  if comes_back; then
    rm -r $undo
    echo "containerd did not come back with the change, and runs with its former settings again." >&2
  else
    echo "containerd did not come back, and neither has it with its former settings, which are in place again." >&2
  fi
  # If we ended, the kubelet would have us restart containerd again and again.
  echo "See its log on this node, and then delete this pod to try again." >&2
  [ -z "${is_ending:-}" ] || exit 1
  idle
}

# Where NVIDIA's runtime gives containers their GPUs, ours must call it.
note_gpu_runtime() {
  for name in "$usual" nvidia; do
    sed -n "s/.*\.runtimes\.$name\.options\.BinaryName = .\(.*nvidia-container-runtime[a-z.]*\).$/\1/p" /tmp/base
  done | head -n 1 | put_file /etc/ckpt/gpu-runtime
}

install() {
  # Even if this rollout fails, the pods of the node's present runtime need a token that is valid.
  [ ! -d $host/etc/ckpt/api ] || share_account
  find_containerd
  read_base
  choose_drop_in

  # A link changes in one step, so that containerd never finds half an installation.
  tree=ckpt-$(cat /opt/ckpt/digest)
  fresh=$tree
  if [ ! -d "$host/opt/$tree" ]; then
    fresh=ckpt-new
    cp -a /opt/ckpt $host/opt/ckpt-new
  fi
  # This also shows that ckpt can run on the node.
  mkdir $host$scratch/settings
  cp -L /settings/* $host$scratch/settings
  on_node "/opt/$fresh/libexec/ckpt/bin/ckpt-runtime" check-settings $scratch/settings ||
    fail "The node keeps the ckpt and the settings that it had."
  [ "$fresh" = "$tree" ] || mv $host/opt/ckpt-new "$host/opt/$tree"
  ln -sfn "$tree" $host/opt/ckpt-link
  mv -T $host/opt/ckpt-link $host/opt/ckpt-node

  mkdir -p $host/etc/ckpt
  for file in /settings/*; do put_file "/etc/ckpt/${file##*/}" <"$file"; done
  share_account
  note_gpu_runtime
  change_drop_in /tmp/ckpt.toml

  # containerd asks the first criu on its own PATH for its version before any checkpoint.
  if [ -z "$(find $host/usr/local/sbin $host/usr/local/bin $host/usr/sbin $host/usr/bin -maxdepth 1 -name criu)" ]; then
    ln -s $helpers/criu $host/usr/local/bin/criu
  fi
}

remove() {
  # Their runtime is needed to stop them.
  [ ! -d $host/etc/ckpt/api ] || share_account
  while grep -qs ckpt-runtime "$host/run/${rancher:+k3s/}"containerd/io.containerd.runtime.v2.task/*/*/runtime; do
    echo "Waiting for the pods of the RuntimeClass ckpt to leave this node"
    sleep 2
  done
  if [ -e "$drop_in" ] || [ -d $undo ]; then
    find_containerd
    read_base
    if grep -qE "default_runtime_name = .ckpt.$|/opt/ckpt-node/" /tmp/base; then
      fail "The node's own settings of containerd use the runtime ckpt, so it stays. Take it out of them first."
    fi
    change_drop_in ""
  fi
  [ "$(readlink $host/usr/local/bin/criu)" != $helpers/criu ] || rm $host/usr/local/bin/criu
  rm -rf $host/opt/ckpt-node $host/opt/ckpt-???????????????? $host/etc/ckpt/api $host/etc/ckpt/gpu-runtime "${uses%/*}"
  for file in /settings/*; do rm -f "$host/etc/ckpt/${file##*/}"; done
}

umask 077
[ "${1:-}" != call ] || { shift && call "$@"; }
tidy
trap tidy EXIT
mkdir $host$scratch
case ${1:-} in
install) install ;;
remove) remove ;;
*) echo "usage: node.sh install|remove" >&2 && exit 2 ;;
esac
touch /tmp/done
if [ "$1" = install ]; then serve; else idle; fi
