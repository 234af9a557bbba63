#!/bin/bash
# Does to a container what NVIDIA's older hook does, and fails where that would. Its argument is the
# driver's root. This host lacks /proc/driver/nvidia, so the tmpfs goes on the directory above.
set -euo pipefail

bind() {
  mkdir -p "$(dirname "$root$2")"
  if [[ -d $1 ]]; then mkdir -p "$root$2"; else [[ -e $root$2 ]] || touch "$root$2"; fi
  mount --bind "$1" "$root$2"
  mount -o "remount,bind,$3" "$root$2"
}

give_node() {
  bind "$driver/dev/$1" "/dev/$1" ro,nosuid,noexec
  # With cgroups of version 2, the real one changes the cgroup's filter instead.
  [[ -z $cgroup ]] ||
    stat -c 'c %Hr:%Lr rw' "$driver/dev/$1" >"/sys/fs/cgroup/devices$cgroup/devices.allow"
}

driver=$1
if (($# == 1)); then
  read -r pid bundle < <(jq -r '"\(.pid) \(.bundle)"')
  root=$(realpath "$(jq -r .root.path "$bundle/config.json")")
  gpus=$(jq -r '.process.env[]' "$bundle/config.json" | sed -n 's/^NVIDIA_VISIBLE_DEVICES=//p')
  cgroup=$(sed -n 's/^[0-9]*:devices://p' "/proc/$pid/cgroup")
  exec nsenter --mount --target "$pid" "$0" "$driver" "$root" "$gpus" "$cgroup"
fi
root=$2 gpus=$3 cgroup=$4

mount -t tmpfs -o mode=0555,nodev,nosuid,noexec tmpfs "$root/proc/driver"
mkdir "$root/proc/driver/nvidia"
echo "ModifyDeviceFiles: 0" >"$root/proc/driver/nvidia/params"
for file in usr/bin/nvidia-smi usr/lib/libnvidia-ml.so.580 lib/firmware/nvidia/gsp.bin; do
  bind "$driver/$file" "/$file" ro,nodev,nosuid
done
ln -sfn libnvidia-ml.so.580 "$root/usr/lib/libnvidia-ml.so"
bind "$driver/run/nvidia-persistenced/socket" /run/nvidia-persistenced/socket nodev,nosuid,noexec
give_node nvidiactl
give_node nvidia-uvm
for gpu in ${gpus//,/ }; do
  give_node "nvidia$gpu"
  bind /proc/fs "/proc/driver/nvidia/gpus/0000:0$gpu:00.0" ro,nodev,nosuid,noexec
done
