apiVersion: v1
kind: Service
metadata:
  name: {{ include "aginfer.name" . }}
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include (ternary "aginfer.gatewaySelector" "aginfer.engineSelector" .Values.gateway.enabled) . | nindent 4 }}
  ports:
    # By number, since older versions do not look a name up among a sidecar's ports.
    - {name: http, port: {{ int .Values.service.port }}, targetPort: {{ ternary 8200 8300 .Values.gateway.enabled }}}
{{- if .Values.trainer.enabled }}
---
# A trainer must call every engine, so this name resolves to each pod, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "aginfer.name" . }}-engines
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "aginfer.engineSelector" . | nindent 4 }}
  ports:
    - {name: engine, port: 30000}
    - {name: daemon, port: 8300}
{{- end }}
