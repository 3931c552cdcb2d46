# A 32B model over the eight H200s of a node, for each replica. Its KV pool is about 120 GB on each card.
# The node needs 2 TB of memory and 6 TB of local NVMe. "Sizing" in docs/kubernetes.md has the rules for another.
engine:
  model: Qwen/Qwen3-32B
  # The folder is not the volume itself, which is root's and cannot be closed to others.
  flags: [--disk-dir=/kv/pages, --disk-gb=5120]
  # --hicache-size is for each card.
  sglangFlags: [--tp-size=8, --hicache-size=200]
  resources:
    requests: {cpu: "64", memory: 1680Gi, ephemeral-storage: 5110Gi}
    limits: {memory: 1680Gi, nvidia.com/gpu: 8}
  volumes:
    kv: {mountPath: /kv, emptyDir: {sizeLimit: 4900Gi}}
    cache: {emptyDir: {sizeLimit: 200Gi}}
    shm: {emptyDir: {sizeLimit: 32Gi}}
  podSpec:
    # The label of NVIDIA's GPU feature discovery.
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
