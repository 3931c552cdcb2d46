# Needs Kubernetes 1.29 or later, and the two images of deploy/Dockerfile. Each pod makes a control token of its own:
#   kubectl exec deploy/aginfer -c daemon -- aginfer token
# For one that outlasts the pod, first run:
#   kubectl create secret generic aginfer --from-literal=token="$(openssl rand -hex 24)"
# Sized for a 7B model on one H200, whose KV pool (90% of its memory, less the weights) is about 120 GB.
# For another card or model, change the nodeSelector, and then:
#   --hicache-size     more than that pool, and twice it if the node has room
#   memory             that, SGLang's reserve of 10 GiB, /dev/shm, and 16 GiB for the processes
#   --disk-gb          twice the two pools together
#   the kv volume      above --disk-gb, on local NVMe
#   ephemeral-storage  above the kv and cache volumes together
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aginfer
  labels:
    app.kubernetes.io/name: aginfer
spec:
  # The Service does not keep a program on one pod. More replicas need the gateway in front.
  replicas: 1
  # A rolling update would wait for a second GPU.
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
    spec:
      # Otherwise the Service below sets AGINFER_PORT to "tcp://...", which the daemon takes for its own setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      # The label of NVIDIA's GPU feature discovery.
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H200
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        - name: daemon
          image: aginfer-daemon:0.2.0
          restartPolicy: Always
          args: [daemon, --engine-url, "http://127.0.0.1:30000", --dump-dir, /dumps]
          env:
            - name: AGINFER_TOKEN
              valueFrom:
                secretKeyRef: {name: aginfer, key: token, optional: true}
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
            requests: {cpu: "1", memory: 512Mi, ephemeral-storage: 1Gi}
            # Held requests may take up to --max-held-mib.
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: dumps, mountPath: /dumps}
            - {name: state, mountPath: /state}
      containers:
        - name: engine
          image: aginfer-engine:0.2.0
          args:
            - engine
            - --aginfer-notify-url=http://127.0.0.1:8300
            - --model=Qwen/Qwen2.5-7B-Instruct
            - --device=gpu
            # Not the volume itself, which is root's and cannot be closed to others.
            - --disk-dir=/kv/pages
            - --disk-gb=640
            - --
            - --hicache-size=200
          env:
            - name: AGINFER_TOKEN
              valueFrom:
                secretKeyRef: {name: aginfer, key: token, optional: true}
            - {name: XDG_STATE_HOME, value: /state}
          # The engine stays on loopback, which keeps its admin routes off the network and out of httpGet's reach.
          startupProbe:
            exec:
              command: [curl, -fsS, "http://127.0.0.1:30000/ready"]
            timeoutSeconds: 5
            failureThreshold: 180
          # It passes only if the engine generates. Restarting the daemon does not cure a hung engine, and this does.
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
                  - 'sleep 5; curl -fsS -X POST -H "x-aginfer-token: $(aginfer token)" http://127.0.0.1:8300/aginfer/abort_held'
          resources:
            # The scheduler does not count the volumes below, so this request must cover them, and the logs.
            requests: {cpu: "8", memory: 224Gi, ephemeral-storage: 690Gi}
            # The DRAM tier, SGLang's reserve of 10 GiB, /dev/shm and the processes themselves.
            limits: {memory: 224Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: kv, mountPath: /kv}
            - {name: cache, mountPath: /var/cache/aginfer}
            - {name: shm, mountPath: /dev/shm}
            - {name: state, mountPath: /state}
      volumes:
        # Larger than --disk-gb, since a pod that outgrows the limit is evicted.
        - name: kv
          emptyDir: {sizeLimit: 620Gi}
        # The model and compiled kernels.
        - name: cache
          emptyDir: {sizeLimit: 60Gi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: dumps
          emptyDir: {sizeLimit: 64Mi}
        # The control token, which the two containers share.
        - name: state
          emptyDir: {sizeLimit: 1Mi}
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
