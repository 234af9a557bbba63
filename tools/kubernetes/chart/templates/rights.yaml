apiVersion: v1
kind: ServiceAccount
metadata:
  name: ckpt
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ckpt
rules:
  # Whether a pod is ready, how it has ended, and which variables are its own.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Whether a workload that could continue a job still exists, and how many pods a Job has.
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ckpt
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ckpt}
subjects:
  - {kind: ServiceAccount, name: ckpt, namespace: {{ quote .Release.Namespace }}}
