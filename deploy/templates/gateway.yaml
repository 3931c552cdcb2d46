{{- if .Values.gateway.enabled }}
{{- $name := printf "%s-gateway" (include "aginfer.name" .) -}}
{{- $gateway := .Values.gateway -}}
{{- $classes := .Values.classes | trimPrefix "\ufeff" | fromToml -}}
{{- $hasTenants := $classes.key_header -}}
{{- range $classes.class }}{{ $hasTenants = or $hasTenants .keys }}{{ end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "aginfer.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "aginfer.gatewaySelector" . | nindent 4 }}
    {{- include "aginfer.labels" . | nindent 4 }}
spec:
  # It keeps in memory where each program is, so a second one would place them differently.
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # It is ready once it has met one replica. This is time to meet the rest.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add .Values.engine.startSeconds 1200 }}
  selector:
    matchLabels:
      {{- include "aginfer.gatewaySelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "aginfer.gatewaySelector" . | nindent 8 }}
        {{- include "aginfer.labels" . | nindent 8 }}
      {{- with $gateway.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "aginfer.podSpec" (list . $gateway.podSpec) | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.daemon.drainSeconds 15 }}
      containers:
        - name: gateway
          image: {{ include "aginfer.image" (list . "gateway") }}
          # A token opens the routes that add and remove replicas.
          command:
            - sh
            - -c
            - exec launch ${AGINFER_TOKEN:+"--control-plane-api-keys=aginfer:aginfer:admin:$AGINFER_TOKEN"} "$@"
            - launch
          args:
            - --host=0.0.0.0
            - --port=8200
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port=8300
            - --selector=app.kubernetes.io/name={{ include "aginfer.name" . }}
            - --health-check-endpoint={{ include "aginfer.readyPath" . }}
            - --shutdown-grace-period-secs={{ int .Values.daemon.drainSeconds }}
            {{- if $hasTenants }}
            # Placing by prompts would let one tenant test a guess at another's.
            - --policy=least_load
            - --least-load-kv-pressure-weight=100
            {{- else }}
            - --policy=cache_aware
            {{- end }}
            {{- range $gateway.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "aginfer.secretVariable" (list . "AGINFER_TOKEN" "token" true) | nindent 12 }}
            {{- with $gateway.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8200}
            - {name: metrics, containerPort: 29000}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          # Time for the Service to drop the pod.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            {{- toYaml $gateway.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
{{- end }}
