# Built from ci/Dockerfile, and pushed where the cluster can pull it.
image: paceline:latest
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Further flags for `paceline serve`, such as [--max-model-len, 8192].
args: []
replicas: 1
port: 8000
resources:
  limits:
    nvidia.com/gpu: 1
# A Secret whose keys become environment variables, such as HF_TOKEN. A VLLM_API_KEY in it replaces the
# random key that the chart makes.
secret: ""
# A PersistentVolumeClaim for weights and compiled kernels. Without one, each pod downloads the model.
cacheClaim: ""
# How long the download and the start may take.
startupSeconds: 1800
# How long open requests get when a pod stops.
shutdownSeconds: 30
nodeSelector: {}
tolerations: []
