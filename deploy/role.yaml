apiVersion: v1
kind: ServiceAccount
metadata:
  name: gabion-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gabion-router
rules:
  # To find the nodes, and to tell a restart from a scale-down.
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  - { apiGroups: [apps], resources: [statefulsets], verbs: [list, watch] }
  # The keys. Clients' own secrets, and the records of their volumes, are written into them.
  - { apiGroups: [""], resources: [secrets], verbs: [list, watch, patch] }
  # To notice and report sandboxes that a scale-down has stranded.
  - { apiGroups: [""], resources: [configmaps], resourceNames: [gabion-nodes], verbs: [list, watch, patch] }
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gabion-router
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: gabion-router }
subjects:
  - { kind: ServiceAccount, name: gabion-router }
