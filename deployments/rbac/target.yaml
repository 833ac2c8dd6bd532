# What Seatrial needs on each cluster where tests run. Bind both roles to the flow pods' identity:
# kubectl apply --namespace TARGET_NAMESPACE --filename deployments/rbac/target.yaml
# kubectl create rolebinding seatrial-workloads --namespace TARGET_NAMESPACE --role seatrial-workloads --user WHO
# kubectl create clusterrolebinding seatrial-cluster-reader --clusterrole seatrial-cluster-reader --user WHO
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: seatrial-workloads}
rules:
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}  # for the stacks of a test that hangs
  # For `interrupt`, which notes on the workload that it deletes a pod.
  - {apiGroups: [jobset.x-k8s.io, batch], resources: [jobsets, jobs], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  # A workload owns these, so they go with it. No Secret can be read. Add other kinds in your tests' `objects`.
  - {apiGroups: [""], resources: [secrets, services, configmaps, persistentvolumeclaims], verbs: [create]}
  # To say why a test cannot start.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: seatrial-cluster-reader}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list]}
  # To tell a test that can never fit from one that has to wait.
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues], verbs: [get]}
