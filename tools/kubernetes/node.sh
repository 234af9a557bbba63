#!/bin/sh
# usage: node.sh install|remove
# Runs in the DaemonSet's pod. Puts ckpt on the node and tells containerd of it, or undoes that.
set -eu
host=/proc/1/root
drop_in=$host/etc/containerd/conf.d/ckpt.toml
stand_in=/opt/ckpt-node/libexec/ckpt/bin/criu

# Running containers are not disturbed.
restart_containerd() {
  if [ -d $host/run/systemd/system ]; then
    nsenter -t 1 -m -- systemctl restart containerd
  else
    for pid in $(pidof containerd); do
      [ "$(readlink "/proc/$pid/ns/pid")" != "$(readlink /proc/1/ns/pid)" ] || kill "$pid"
    done
  fi
}

install() {
  if ! grep -q /etc/containerd/conf.d/ $host/etc/containerd/config.toml; then
    echo 'Add imports = ["/etc/containerd/conf.d/*.toml"] to /etc/containerd/config.toml on this node.' >&2
    exit 1
  fi
  # A link changes in one step, so that containerd never finds half an installation.
  tree=ckpt-$(cat /opt/ckpt/digest)
  if [ ! -d "$host/opt/$tree" ]; then
    rm -rf $host/opt/ckpt-new
    cp -a /opt/ckpt $host/opt/ckpt-new
    mv $host/opt/ckpt-new "$host/opt/$tree"
  fi
  ln -sfn "$tree" $host/opt/ckpt-link
  mv -T $host/opt/ckpt-link $host/opt/ckpt-node

  # containerd asks the first criu on its own PATH for its version before any checkpoint.
  if [ -z "$(find $host/usr/local/sbin $host/usr/local/bin $host/usr/sbin $host/usr/bin -maxdepth 1 -name criu)" ]; then
    ln -s $stand_in $host/usr/local/bin/criu
  fi

  umask 077
  mkdir -p $host/etc/ckpt $host/etc/containerd/conf.d
  for file in /settings/*; do
    cp -L "$file" $host/etc/ckpt/.new
    mv $host/etc/ckpt/.new "$host/etc/ckpt/${file##*/}"
  done

  # The new runtime must manage cgroups as the node's usual one does.
  systemd=false
  if grep -qsE '^[[:space:]]*SystemdCgroup *= *true' $host/etc/containerd/config.toml; then systemd=true; fi
  runtime='plugins."io.containerd.cri.v1.runtime".containerd.runtimes.ckpt'
  cat >/tmp/ckpt.toml <<END
version = 3
[$runtime]
runtime_type = "io.containerd.runc.v2"
pod_annotations = ["ckpt/*"]
[$runtime.options]
BinaryName = "/opt/ckpt-node/libexec/ckpt/bin/ckpt-runtime"
SystemdCgroup = $systemd
END
  cmp -s /tmp/ckpt.toml $drop_in || { cp /tmp/ckpt.toml $drop_in && restart_containerd; }
}

remove() {
  # Their runtime is needed to stop them.
  while grep -qs ckpt-runtime $host/run/containerd/io.containerd.runtime.v2.task/*/*/runtime; do
    echo "Waiting for the pods of the RuntimeClass ckpt to leave this node"
    sleep 2
  done
  [ ! -e $drop_in ] || { rm $drop_in && restart_containerd; }
  [ "$(readlink $host/usr/local/bin/criu)" != $stand_in ] || rm $host/usr/local/bin/criu
  rm -rf $host/opt/ckpt-node $host/opt/ckpt-????????????????
  for file in /settings/*; do rm -f "$host/etc/ckpt/${file##*/}"; done
}

case ${1:-} in
install) install ;;
remove) remove ;;
*) echo "usage: node.sh install|remove" >&2 && exit 2 ;;
esac
touch /tmp/done
trap 'exit 0' TERM
sleep inf &
wait
