{{- /* (list PEERS PORT...). Kubernetes reads a rule with no peers as "everyone", so that rule is left out. */ -}}
{{- define "aginfer.allow" -}}
{{- if first . }}
    - from: {{ first . | toJson }}
      ports: [{{ range $index, $port := rest . }}{{ if $index }}, {{ end }}{port: {{ $port }}}{{ end }}]
{{- end }}
{{- end -}}

{{- $peers := .Values.networkPolicy -}}
{{- if $peers.enabled -}}
{{- $engines := list (dict "podSelector" (dict "matchLabels" (include "aginfer.engineSelector" . | fromYaml))) -}}
{{- $gateway := list (dict "podSelector" (dict "matchLabels" (include "aginfer.gatewaySelector" . | fromYaml))) -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "aginfer.name" . }}
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "aginfer.engineSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- include "aginfer.allow" (list (ternary $gateway $peers.clients .Values.gateway.enabled) 8300) }}
    {{- include "aginfer.allow" (list $peers.prometheus 8300) }}
    {{- if .Values.trainer.enabled }}
    {{- include "aginfer.allow" (list $peers.trainers 8300 30000) }}
    {{- end }}
{{- if .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "aginfer.name" . }}-gateway
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "aginfer.gatewaySelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- include "aginfer.allow" (list $peers.clients 8200) }}
    {{- /* A daemon asks the gateway whether another replica has room. */}}
    {{- include "aginfer.allow" (list $engines 8200) }}
    {{- include "aginfer.allow" (list $peers.prometheus 29000) }}
    {{- if .Values.trainer.enabled }}
    {{- include "aginfer.allow" (list $peers.trainers 8200) }}
    {{- end }}
{{- end }}
{{- end }}
