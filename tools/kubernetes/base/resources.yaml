apiVersion: v1
kind: Namespace
metadata:
  name: ckpt
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: ckpt
handler: ckpt
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ckpt
spec:
  selector:
    matchLabels: {app: ckpt}
  template:
    metadata:
      labels: {app: ckpt}
    spec:
      hostPID: true
      # Time to roll back, if the pod is deleted while containerd restarts.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: node
          image: localhost/ckpt:local
          command: [/node.sh]
          args: [install]
          securityContext: {privileged: true}
          readinessProbe:
            exec: {command: [test, -e, /tmp/done]}
            periodSeconds: 2
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
      volumes:
        - name: settings
          secret: {secretName: ckpt-settings}
