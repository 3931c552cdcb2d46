{{- $monitoring := .Values.monitoring -}}
{{- if $monitoring.enabled -}}
{{- $name := include "aginfer.name" . -}}
{{- $labels := include "aginfer.labels" . | fromYaml | merge (deepCopy $monitoring.labels) -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "aginfer.engineSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        # The alerts and the dashboard find the daemon's process by this name.
        - {action: replace, targetLabel: job, replacement: aginfer}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- if .Values.gateway.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-gateway
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "aginfer.gatewaySelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "prometheus/alerts.yml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    # What Grafana's dashboard sidecar looks for.
    {{- merge (deepCopy $labels) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  aginfer.json: |
    {{- .Files.Get "grafana/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
