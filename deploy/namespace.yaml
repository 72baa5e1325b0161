apiVersion: v1
kind: Namespace
metadata:
  name: gabion
  labels:
    # No pod is privileged, but `baseline` forbids the nodes' unconfined seccomp and AppArmor.
    pod-security.kubernetes.io/enforce: privileged
