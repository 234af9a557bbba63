apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: ckpt
handler: ckpt
{{- with .Values.nodeSelector }}
scheduling:
  nodeSelector: {{ toJson . }}
{{- end }}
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
      annotations:
        # So that new settings roll out.
        settings: {{ include (print $.Template.BasePath "/settings.yaml") . | sha256sum | trunc 8 | quote }}
    spec:
      hostPID: true
      serviceAccountName: ckpt
      # Time to roll back, if the pod is deleted while containerd restarts.
      terminationGracePeriodSeconds: {{ add 30 (mul 2 .Values.containerdSeconds) }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets:
        {{- range .Values.imagePullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      containers:
        - name: node
          image: {{ quote .Values.image }}
          command: [/node.sh]
          args: [{{ .Values.remove | ternary "remove" "install" }}]
          env:
            - {name: CKPT_CONTAINERD_SECONDS, value: {{ int .Values.containerdSeconds | quote }}}
            - {name: CKPT_KEEP_UNUSED_SECONDS, value: {{ int .Values.keepUnusedSeconds | quote }}}
          securityContext: {privileged: true}
          readinessProbe:
            exec: {command: [test, -e, /tmp/done]}
            periodSeconds: 2
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
      volumes:
        - name: settings
          secret: {secretName: ckpt-settings}
