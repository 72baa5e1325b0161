apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gabion-node
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: gabion-node }
  minReplicas: 3
  maxReplicas: 30
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 70 } }
    - type: Resource
      resource: { name: memory, target: { type: Utilization, averageUtilization: 70 } }
  behavior:
    # A node that goes ends its sandboxes' processes, and its files have to fit on the others.
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
