# Only routers reach nodes. What leaves a node is for its own gateway to decide, by --allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gabion-node
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: node }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/component: router }
      ports: [{ port: api }]
---
# Anyone reaches the routers' API, and only nodes their other port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gabion-router
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: router }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: api }]
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/component: node }
      ports: [{ port: cluster }]
