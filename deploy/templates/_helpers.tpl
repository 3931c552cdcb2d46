{{/* The name of the Service and of the engines' Deployment. Every other name starts with it. */}}
{{- define "aginfer.name" -}}
{{- $name := ternary .Release.Name (printf "%s-aginfer" .Release.Name) (contains "aginfer" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,52}$" $name) -}}
{{- fail (printf "%q cannot name Services. Give the release a name of at most 45 letters, digits and hyphens, with a letter first." $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "aginfer.engineSelector" -}}
app.kubernetes.io/name: {{ include "aginfer.name" . }}
{{- end }}

{{- define "aginfer.gatewaySelector" -}}
app.kubernetes.io/name: {{ include "aginfer.name" . }}-gateway
{{- end }}

{{- define "aginfer.labels" -}}
app.kubernetes.io/part-of: aginfer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* (list $ TARGET), where TARGET is one of the Dockerfile's. */}}
{{- define "aginfer.image" -}}
{{- $root := first . -}}
{{- $name := printf "aginfer-%s:%s" (last .) ($root.Values.images.tag | default $root.Chart.AppVersion) -}}
{{- list (trimSuffix "/" $root.Values.images.registry) $name | compact | join "/" | quote -}}
{{- end }}

{{/* (list $ VARIABLE KEY IS_OPTIONAL): a container's variable that holds a key of the Secret. */}}
{{- define "aginfer.secretVariable" -}}
{{- $root := first . -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ $root.Values.secret.name | default (include "aginfer.name" $root) | quote }}, key: {{ index . 2 }}, optional: {{ index . 3 }}}
{{- end }}

{{/* What the daemon and its engine must agree on. With no token in the Secret, they make one and share it by a file. */}}
{{- define "aginfer.sharedVariables" -}}
{{ include "aginfer.secretVariable" (list . "AGINFER_TOKEN" "token" (not .Values.trainer.enabled)) }}
- {name: XDG_STATE_HOME, value: /state}
{{- if .Values.secret.hasEngineApiKey }}
{{ include "aginfer.secretVariable" (list . "AGINFER_ENGINE_API_KEY" "engine-api-key" false) }}
{{- end }}
{{- end }}

{{/* A trainer's pause fails /ready. Its replica must keep its programs, and their requests must wait. */}}
{{- define "aginfer.readyPath" -}}
{{ ternary "/health" "/ready" .Values.trainer.enabled }}
{{- end }}

{{/* (list $ OVERRIDES): the fields of a pod's spec that both kinds of pod have. */}}
{{- define "aginfer.podSpec" -}}
{{- $security := dict "runAsNonRoot" true "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" -}}
{{- /* With service links, a Service named aginfer sets AGINFER_PORT, which the daemon takes for its own setting. */ -}}
{{- $spec := dict "securityContext" $security "enableServiceLinks" false -}}
{{- with (first .).Values.images.pullSecrets }}{{ $_ := set $spec "imagePullSecrets" . }}{{ end -}}
{{- mergeOverwrite $spec (last .) | toYaml -}}
{{- end }}
