#!/usr/bin/env bash
# Runs COMMAND as if on a host of its own: with its own PIDs, mounts, IPC, terminals, /run and
# /dev/shm, and no network but loopback. Whatever it leaves running ends with it. Cgroups and other
# files are shared.
set -euo pipefail
: "${1:?usage: isolate.sh COMMAND [ARGUMENT...]}"

if [[ $$ != 1 ]]; then
  exec unshare --pid --mount-proc --ipc --net --uts --kill-child bash "$0" "$@"
fi

mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t devpts -o newinstance,ptmxmode=0666,gid=5,mode=620 devpts /dev/pts
ip link set lo up
# Gloo listens at the address of the host's name, which may be one that this network lacks.
hostname localhost

# This shell stays as the first process, which has to reap the orphans.
"$@"
exit
