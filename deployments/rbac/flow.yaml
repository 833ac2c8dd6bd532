# Flow pods. They need no rights where they run; target.yaml holds those that they need on a target.
# kubectl apply --namespace NAMESPACE --filename deployments/rbac/flow.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: seatrial-flow}
