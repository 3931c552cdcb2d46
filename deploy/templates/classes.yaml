{{- /* A daemon that starts on a bad file exits, so what can be caught here is. */ -}}
{{- if not (.Values.classes | trimPrefix "\ufeff" | fromToml).class -}}
{{- fail "`classes` must be the text of a TOML file with at least one [[class]]. Pass a file with --set-file classes=FILE." -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aginfer.name" . }}-classes
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
data:
  {{- dict "classes.toml" (trimPrefix "\ufeff" .Values.classes) | toYaml | nindent 2 }}
