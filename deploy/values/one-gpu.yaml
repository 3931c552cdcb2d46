# A 7B model on one H200 for each replica. Its KV pool, 90% of the card less the weights, is about 120 GB.
# "Sizing" in docs/kubernetes.md has the rules for another card or model.
engine:
  model: Qwen/Qwen2.5-7B-Instruct
  # The folder is not the volume itself, which is root's and cannot be closed to others.
  flags: [--disk-dir=/kv/pages, --disk-gb=640]
  sglangFlags: [--hicache-size=200]
  resources:
    requests: {cpu: "8", memory: 224Gi, ephemeral-storage: 690Gi}
    limits: {memory: 224Gi, nvidia.com/gpu: 1}
  volumes:
    kv: {mountPath: /kv, emptyDir: {sizeLimit: 620Gi}}
  podSpec:
    # The label of NVIDIA's GPU feature discovery.
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
