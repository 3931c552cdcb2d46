# docs/kubernetes.md explains the chart. These defaults serve a 7B model on any GPU that holds it.
# values/one-gpu.yaml and values/eight-gpus.yaml are sized to make the most of a card.

images:
  # Where the three images of the Dockerfile were pushed, such as registry.example.com/team.
  registry: ""
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

# A Secret that you make. The chart never writes to it.
secret:
  # The default is the name of the Service. Its optional keys are `token` and `hf-token`.
  name: ""
  # Its `engine-api-key` locks the engines. Clients then need that key, or one that `classes` lists.
  hasEngineApiKey: false

# The text of the classes file: --set-file classes=FILE. A change reaches running replicas, and restarts none.
classes: |
  [[class]]
  name = "default"

engine:
  model: Qwen/Qwen2.5-7B-Instruct
  replicas: 2
  # Whether an update starts a new pod before it stops an old one. That takes a spare set of GPUs.
  surge: false
  # For `aginfer engine`, such as --disk-gb=640.
  flags: []
  # For SGLang, such as --tp-size=8.
  sglangFlags: []
  env: []
  # The time to download and load the model.
  startSeconds: 1800
  # An engine that generates nothing for this long is restarted. Keep it above the time that new weights take to load.
  hungSeconds: 180
  resources:
    # The scheduler does not count emptyDir volumes, so ephemeral-storage must cover them, and the logs.
    requests: {cpu: "8", memory: 128Gi, ephemeral-storage: 70Gi}
    limits: {memory: 128Gi, nvidia.com/gpu: 1}
  # Each is a volume of the pod, and where the engine mounts it. To change its kind, set `emptyDir: null`.
  volumes:
    # The model and compiled kernels.
    cache: {mountPath: /var/cache/aginfer, emptyDir: {sizeLimit: 60Gi}}
    shm: {mountPath: /dev/shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
  podAnnotations: {}
  # More fields of the pod's spec, such as nodeSelector, tolerations, affinity or runtimeClassName.
  podSpec: {}

daemon:
  # For `aginfer daemon`, such as --target-wait-s=30.
  flags: []
  # Such as OTEL_EXPORTER_OTLP_ENDPOINT.
  env: []
  # How long a stopping pod may go on serving the turns that it has.
  drainSeconds: 300
  resources:
    requests: {cpu: "1", memory: 512Mi, ephemeral-storage: 1Gi}
    # Held requests may take up to --max-held-mib.
    limits: {memory: 3Gi}

gateway:
  # Without it there is one replica, since a Service does not keep a program on one pod.
  enabled: true
  # For `smg launch`. They override those of gateway/launch.
  flags: []
  env: []
  resources:
    requests: {cpu: "2", memory: 2Gi}
    limits: {memory: 8Gi}
  podAnnotations: {}
  podSpec: {}

service:
  type: ClusterIP
  port: 8300
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# It needs a custom metrics API that serves aginfer_load. engine.replicas is then not used.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Waits stretch at a load of 1. The rest is room for the minutes that a new replica takes to start.
  targetLoad: 0.7
  behavior:
    # Each program of a removed replica costs a rebuild, so replicas go late, and one at a time.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

# It needs the Prometheus Operator.
monitoring:
  enabled: false
  # What your Prometheus selects its PodMonitors and rules by, such as `release: kube-prometheus-stack`.
  labels: {}
  # These two cover every release that Prometheus scrapes, so one release is enough to install them.
  rules: true
  dashboard: true

# Each list holds the peers of a NetworkPolicy. An empty one lets nobody in.
networkPolicy:
  enabled: true
  clients:
    - podSelector: {}
  prometheus:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  trainers:
    - podSelector: {matchLabels: {app.kubernetes.io/component: trainer}}

# Opens the engines' own port to trainers. The Secret must then have `admin-api-key` and `token`.
trainer:
  enabled: false
