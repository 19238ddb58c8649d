image: "" # required: built from deploy/Dockerfile
imagePullSecrets: []
model: "" # required: a Hugging Face name, or a folder under /cache
replicas: 2

# Flags of `headrace serve`, without their dashes. For example: {max-running: 128, quantization: fp8}
# A list repeats its flag: {lora: [sql=/cache/sql, poems=/cache/poems]}
# Unless these or `env` say otherwise, the chart gives `device: cuda` to a pod with a GPU in its
# limits, and `max-connection-age-s: 300` where there is no gateway. A null drops either.
settings: {}
env: [] # for example HF_TOKEN, from a secret

resources:
  requests: {cpu: 4, memory: 4Gi} # and settings.kv-offload-gib
  limits: {nvidia.com/gpu: 1} # as many as settings.tensor-parallel
runtimeClassName: "" # such as nvidia, where that is not the nodes' default runtime
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}

startupSeconds: 1800 # a first start downloads the model and compiles kernels
drain: # the pod's grace period follows from these
  noticeSeconds: 5
  timeoutSeconds: 120

# The volume for models and compiled kernels. To keep them across pods, name a ReadWriteMany claim:
# {persistentVolumeClaim: {claimName: NAME}}. Empty is an emptyDir.
cacheVolume: {}

http: # OpenAI's and Anthropic's APIs, on port 8000 of the service NAME-http
  enabled: false

tls:
  secret: "" # with tls.crt and tls.key
  mutual: false # callers need a certificate from the secret's ca.crt
tokenSecret: "" # with bearer tokens, one a line, under the key "tokens"
adminTokenSecret: "" # the same for AdminService, which it turns on

maxUnavailable: 1 # in a voluntary disruption, such as a node's drain

serviceMonitor: # needs the Prometheus operator
  enabled: false
  labels: {}

autoscaling: # needs an adapter that offers the metric through the custom metrics API
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  waitingPerReplica: 4

gateway: # SMG: cache-aware routing, and OpenAI's HTTP API
  enabled: false
  image: "" # required: one that has the `smg` command
  apiKeySecret: "" # required: under the key "key". Without a key, anyone could add backends
  replicas: 1 # each keeps its own picture of the replicas' caches
  resources:
    requests: {cpu: 1, memory: 1Gi}
  args: []
