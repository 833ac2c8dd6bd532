# For the chart prefect/prefect-worker. Install it once for each pool:
# helm upgrade --install seatrial-POOL prefect/prefect-worker --namespace NAMESPACE \
#   --values deployments/worker-values.yaml --set worker.config.workPool=POOL

# The chart's default would give both releases' objects the same name.
fullnameOverride: ""

worker:
  image:
    prefectTag: 3.9.8-python3.11-kubernetes
  config:
    workPool: tpu
    type: kubernetes
    installPolicy: never
  apiConfig: cloud
  cloudApiConfig:
    accountId: ""  # yours
    workspaceId: ""  # yours
    apiKeySecret: {name: prefect-api-key, key: key}
    # Flow pods refer to that Secret, so the key is in no Job's manifest.
    jobApiKeyPropagation: secretRef
  livenessProbe:
    enabled: true
  extraEnvVars:
    - {name: DO_NOT_TRACK, value: "1"}
    - {name: PREFECT_CLIENT_MAX_RETRIES, value: "10"}

# rbac/worker.yaml grants less than the chart's own role.
serviceAccount: {create: false, name: seatrial-worker}
role: {create: false}
rolebinding: {create: false}
