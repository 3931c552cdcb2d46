{{- $name := include "aginfer.name" . -}}
{{- $engine := .Values.engine -}}
{{- if and (not .Values.gateway.enabled) (or .Values.autoscaling.enabled (gt (int $engine.replicas) 1)) -}}
{{- fail "Several replicas need the gateway, or most turns miss the cache. Set gateway.enabled, or keep to one replica with no autoscaling." -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "aginfer.engineSelector" . | nindent 4 }}
    {{- include "aginfer.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int $engine.replicas }}
  {{- else }}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace $name }}
  # The present count. An upgrade that dropped this field would leave one replica.
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  {{- if or .Values.gateway.enabled $engine.surge }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ ternary 1 0 $engine.surge }}, maxUnavailable: {{ ternary 0 1 $engine.surge }}}
  # Time for a new pod to be found, before the next old one stops.
  minReadySeconds: 10
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  # Time to pull the image, and then for the engine's start-up probe.
  progressDeadlineSeconds: {{ add $engine.startSeconds 1200 }}
  selector:
    matchLabels:
      {{- include "aginfer.engineSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "aginfer.engineSelector" . | nindent 8 }}
        {{- include "aginfer.labels" . | nindent 8 }}
      {{- with $engine.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "aginfer.podSpec" (list . $engine.podSpec) | nindent 6 }}
      automountServiceAccountToken: false
      # The drain, and a minute more for traffic to turn away and for the engine to exit.
      terminationGracePeriodSeconds: {{ add .Values.daemon.drainSeconds 60 }}
      initContainers:
        - name: daemon
          image: {{ include "aginfer.image" (list . "daemon") }}
          restartPolicy: Always
          args:
            - daemon
            - --host=0.0.0.0
            - --port=8300
            - --engine-url=http://127.0.0.1:30000
            - --classes=/classes/classes.toml
            - --dump-dir=/dumps
            - --drain-s={{ int .Values.daemon.drainSeconds }}
            {{- if .Values.gateway.enabled }}
            - --gateway-url=http://{{ $name }}.{{ .Release.Namespace }}.svc:{{ int .Values.service.port }}
            {{- end }}
            {{- range .Values.daemon.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "aginfer.sharedVariables" . | nindent 12 }}
            {{- with .Values.daemon.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8300}
          # The engine starts only once this passes, so it must not be /ready.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: {{ include "aginfer.readyPath" . }}, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.daemon.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole folder, since a file that is mounted by subPath is never updated.
            - {name: classes, mountPath: /classes, readOnly: true}
            - {name: dumps, mountPath: /dumps}
            - {name: state, mountPath: /state}
      containers:
        - name: engine
          image: {{ include "aginfer.image" (list . "engine") }}
          args:
            - engine
            - --host={{ ternary "0.0.0.0" "127.0.0.1" .Values.trainer.enabled }}
            - --port=30000
            - --aginfer-notify-url=http://127.0.0.1:8300
            - {{ print "--model=" $engine.model | quote }}
            - --device=gpu
            {{- range $engine.flags }}
            - {{ quote . }}
            {{- end }}
            - --
            {{- if .Values.secret.hasEngineApiKey }}
            - --api-key=$(AGINFER_ENGINE_API_KEY)
            {{- end }}
            {{- range $engine.sglangFlags }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "aginfer.sharedVariables" . | nindent 12 }}
            {{- include "aginfer.secretVariable" (list . "HF_TOKEN" "hf-token" true) | nindent 12 }}
            {{- if .Values.trainer.enabled }}
            {{- include "aginfer.secretVariable" (list . "SGLANG_ADMIN_API_KEY" "admin-api-key" false) | nindent 12 }}
            {{- end }}
            {{- with $engine.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # These are commands, since httpGet cannot reach an engine on loopback.
          startupProbe:
            exec:
              command: [curl, -fsS, "http://127.0.0.1:30000/ready"]
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ divf $engine.startSeconds 10 | ceil | int }}
          # It passes only if the engine generates. Restarting the daemon does not cure a hung engine, and this does.
          livenessProbe:
            exec:
              command: [curl, -fsS, "http://127.0.0.1:30000/health"]
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: {{ divf $engine.hungSeconds 30 | ceil | int }}
            # A hung engine finishes no turn, so its restart does not wait for the drain.
            terminationGracePeriodSeconds: 30
          # A sidecar is stopped last. So the engine's stop waits here, until the daemon has no turn left.
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  {{- /* With no gateway to take turns back, the Service must first drop the pod. */}}
                  - '{{ if not .Values.gateway.enabled }}sleep 5; {{ end }}curl -fsS -X POST -H "x-aginfer-token: $(aginfer token)" http://127.0.0.1:8300/aginfer/drain'
          resources:
            {{- toYaml $engine.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- range $volume, $source := $engine.volumes }}
            - {name: {{ quote $volume }}, mountPath: {{ quote $source.mountPath }}}
            {{- end }}
      volumes:
        - name: classes
          configMap: {name: {{ $name }}-classes}
        - name: dumps
          emptyDir: {sizeLimit: 64Mi}
        # The control token, which the two containers share.
        - name: state
          emptyDir: {sizeLimit: 1Mi}
        {{- range $volume, $source := $engine.volumes }}
        - name: {{ quote $volume }}
          {{- omit $source "mountPath" | toYaml | nindent 10 }}
        {{- end }}
