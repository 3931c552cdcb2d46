# One replica of a 7B model on one H200, for Kubernetes 1.29 or later. See docs/kubernetes.md. It is the output of:
#   helm template aginfer deploy -f deploy/values/one-gpu.yaml -f deploy/values/lone.yaml
---
# Source: aginfer/templates/classes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: aginfer-classes
  labels:
    app.kubernetes.io/part-of: aginfer
    app.kubernetes.io/instance: "aginfer"
data:
  classes.toml: |
    [[class]]
    name = "default"

---
# Source: aginfer/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: aginfer
  labels:
    app.kubernetes.io/part-of: aginfer
    app.kubernetes.io/instance: "aginfer"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: aginfer
  ports:
    # By number, since older versions do not look a name up among a sidecar's ports.
    - {name: http, port: 8300, targetPort: 8300}

---
# Source: aginfer/templates/engines.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aginfer
  labels:
    app.kubernetes.io/name: aginfer
    app.kubernetes.io/part-of: aginfer
    app.kubernetes.io/instance: "aginfer"
spec:
  replicas: 1
  strategy: {type: Recreate}
  # Time to pull the image, and then for the engine's start-up probe.
  progressDeadlineSeconds: 3000
  selector:
    matchLabels:
      app.kubernetes.io/name: aginfer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aginfer
        app.kubernetes.io/part-of: aginfer
        app.kubernetes.io/instance: "aginfer"
    spec:
      enableServiceLinks: false
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H200
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
      automountServiceAccountToken: false
      # The drain, and a minute more for traffic to turn away and for the engine to exit.
      terminationGracePeriodSeconds: 80
      initContainers:
        - name: daemon
          image: "aginfer-daemon:0.2.0"
          restartPolicy: Always
          args:
            - daemon
            - --host=0.0.0.0
            - --port=8300
            - --engine-url=http://127.0.0.1:30000
            - --classes=/classes/classes.toml
            - --dump-dir=/dumps
            - --drain-s=20
          env:
            - name: AGINFER_TOKEN
              valueFrom:
                secretKeyRef: {name: "aginfer", key: token, optional: true}
            - {name: XDG_STATE_HOME, value: /state}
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
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            limits:
              memory: 3Gi
            requests:
              cpu: "1"
              ephemeral-storage: 1Gi
              memory: 512Mi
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
          image: "aginfer-engine:0.2.0"
          args:
            - engine
            - --host=127.0.0.1
            - --port=30000
            - --aginfer-notify-url=http://127.0.0.1:8300
            - "--model=Qwen/Qwen2.5-7B-Instruct"
            - --device=gpu
            - "--disk-dir=/kv/pages"
            - "--disk-gb=640"
            - --
            - "--hicache-size=200"
          env:
            - name: AGINFER_TOKEN
              valueFrom:
                secretKeyRef: {name: "aginfer", key: token, optional: true}
            - {name: XDG_STATE_HOME, value: /state}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: "aginfer", key: hf-token, optional: true}
          # These are commands, since httpGet cannot reach an engine on loopback.
          startupProbe:
            exec:
              command: [curl, -fsS, "http://127.0.0.1:30000/ready"]
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          # It passes only if the engine generates. Restarting the daemon does not cure a hung engine, and this does.
          livenessProbe:
            exec:
              command: [curl, -fsS, "http://127.0.0.1:30000/health"]
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 6
            # A hung engine finishes no turn, so its restart does not wait for the drain.
            terminationGracePeriodSeconds: 30
          # A sidecar is stopped last. So the engine's stop waits here, until the daemon has no turn left.
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - 'sleep 5; curl -fsS -X POST -H "x-aginfer-token: $(aginfer token)" http://127.0.0.1:8300/aginfer/drain'
          resources:
            limits:
              memory: 224Gi
              nvidia.com/gpu: 1
            requests:
              cpu: "8"
              ephemeral-storage: 690Gi
              memory: 224Gi
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: "cache", mountPath: "/var/cache/aginfer"}
            - {name: "kv", mountPath: "/kv"}
            - {name: "shm", mountPath: "/dev/shm"}
      volumes:
        - name: classes
          configMap: {name: aginfer-classes}
        - name: dumps
          emptyDir: {sizeLimit: 64Mi}
        # The control token, which the two containers share.
        - name: state
          emptyDir: {sizeLimit: 1Mi}
        - name: "cache"
          emptyDir:
            sizeLimit: 60Gi
        - name: "kv"
          emptyDir:
            sizeLimit: 620Gi
        - name: "shm"
          emptyDir:
            medium: Memory
            sizeLimit: 8Gi
