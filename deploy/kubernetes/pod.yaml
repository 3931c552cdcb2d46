# Needs Kubernetes 1.29 or later, the two images of deploy/Dockerfile, and a token:
#   kubectl create secret generic aginfer --from-literal=token="$(openssl rand -hex 24)"
apiVersion: v1
kind: Pod
metadata:
  name: aginfer
  labels:
    app.kubernetes.io/name: aginfer
spec:
  # Otherwise the Service below sets AGINFER_PORT to "tcp://...", which the daemon takes for its own setting.
  enableServiceLinks: false
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 90
  securityContext:
    runAsNonRoot: true
    fsGroup: 10001
  initContainers:
    - name: daemon
      image: aginfer-daemon:0.1.0
      restartPolicy: Always
      args: [daemon, --engine-url, "http://127.0.0.1:30000", --dump-dir, /dumps]
      env:
        - name: AGINFER_TOKEN
          valueFrom:
            secretKeyRef: {name: aginfer, key: token}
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
        requests: {cpu: "1", memory: 512Mi}
        # Held requests may take up to --max-held-mib.
        limits: {memory: 3Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: dumps, mountPath: /dumps}
  containers:
    - name: engine
      image: aginfer-engine:0.1.0
      args:
        - engine
        - --aginfer-notify-url=http://127.0.0.1:8300
        - --model=Qwen/Qwen2.5-7B-Instruct
        - --device=gpu
        - --disk-dir=/kv
        - --disk-gb=180
        - --
        - --hicache-size=64
      env:
        - name: AGINFER_TOKEN
          valueFrom:
            secretKeyRef: {name: aginfer, key: token}
      # The engine stays on loopback, which keeps its admin routes off the network and out of httpGet's reach.
      startupProbe:
        exec:
          command: [curl, -fsS, "http://127.0.0.1:30000/ready"]
        timeoutSeconds: 5
        failureThreshold: 180
      # Restarting the daemon does not cure a hung engine. This does.
      livenessProbe:
        exec:
          command: [curl, -fsS, "http://127.0.0.1:30000/health"]
        periodSeconds: 30
        timeoutSeconds: 25
        failureThreshold: 6
      # A sidecar is stopped last. So wait for the Service to drop the pod, then send held requests elsewhere.
      lifecycle:
        preStop:
          exec:
            command:
              - sh
              - -c
              - 'sleep 5; curl -fsS -X POST -H "x-aginfer-token: $AGINFER_TOKEN" http://127.0.0.1:8300/aginfer/abort_held'
      resources:
        requests: {cpu: "8", memory: 96Gi}
        # The DRAM tier, SGLang's reserve of 10 GiB, and the processes themselves.
        limits: {memory: 96Gi, nvidia.com/gpu: 1}
      securityContext:
        allowPrivilegeEscalation: false
      volumeMounts:
        - {name: kv, mountPath: /kv}
        - {name: cache, mountPath: /var/cache/aginfer}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    # Larger than --disk-gb, since a pod that outgrows the limit is evicted.
    - name: kv
      emptyDir: {sizeLimit: 200Gi}
    - name: cache
      emptyDir: {}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 8Gi}
    - name: dumps
      emptyDir: {sizeLimit: 64Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: aginfer
spec:
  selector:
    app.kubernetes.io/name: aginfer
  ports:
    # By number, since older versions do not look a name up among a sidecar's ports.
    - {name: http, port: 8300, targetPort: 8300}
