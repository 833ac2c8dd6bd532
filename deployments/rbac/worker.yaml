# Prefect's workers: they start flow pods as Jobs, watch them, and delete them on a cancel.
# kubectl apply --namespace NAMESPACE --filename deployments/rbac/worker.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: seatrial-worker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: seatrial-worker}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # To show the log of a pod that died before it reached Prefect.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: seatrial-worker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: seatrial-worker}
subjects:
  - {kind: ServiceAccount, name: seatrial-worker}
