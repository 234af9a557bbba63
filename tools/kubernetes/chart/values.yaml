# See docs/kubernetes.md.
image: localhost/ckpt:local
imagePullSecrets: []
# Where each namespace's snapshots may be. With no entry, each node has /var/lib/ckpt-pods/NAMESPACE.
tenants: {}
# Keys and certificates, by the names that they get in /etc/ckpt on the nodes.
files: {}
# How long a snapshot of ckpt/warm or ckpt/continue stays once nothing uses it.
keepUnusedSeconds: 604800
# How long containerd may take to restart.
containerdSeconds: 60
# The nodes that get ckpt, and so the pods of its RuntimeClass.
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
# Takes ckpt off the nodes. Roll this out before `helm uninstall`.
remove: false
