{{- $usual := dict "*" (dict "locations" (list "/var/lib/ckpt-pods/{namespace}")) }}
# Each of these files goes to /etc/ckpt on the nodes.
apiVersion: v1
kind: Secret
metadata:
  name: ckpt-settings
data:
  tenants.json: {{ .Values.tenants | default $usual | toJson | b64enc | quote }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ b64enc $text | quote }}
  {{- end }}
