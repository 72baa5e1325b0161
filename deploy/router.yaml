apiVersion: apps/v1
kind: Deployment
metadata:
  name: gabion-router
  labels: { app.kubernetes.io/component: router }
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/component: router }
  template:
    metadata:
      labels: { app.kubernetes.io/component: router }
    spec:
      serviceAccountName: gabion-router
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/component: router }
      containers:
        - name: router
          image: gabion
          command: [gabion-router, serve]
          args:
            - --namespace=$(NAMESPACE)
            - --domain=$(DOMAIN)
            - --cluster-certs=/etc/gabion/cluster
            - --tls-certs=/etc/gabion/public
          envFrom:
            - configMapRef: { name: gabion-settings }
          env:
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          ports:
            - { name: api, containerPort: 7420 }
            - { name: cluster, containerPort: 7421 }
          # It has no liveness probe: a restart while the Kubernetes API is down would leave it knowing no node.
          readinessProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 2
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 1001
            runAsGroup: 1001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: cluster, mountPath: /etc/gabion/cluster, readOnly: true }
            - { name: public, mountPath: /etc/gabion/public, readOnly: true }
      volumes:
        - name: cluster
          secret: { secretName: gabion-router-tls }
        - name: public
          secret: { secretName: gabion-tls, optional: true }
---
apiVersion: v1
kind: Service
metadata:
  name: gabion
spec:
  selector: { app.kubernetes.io/component: router }
  ports:
    - { name: api, port: 7420, targetPort: api }
    - { name: cluster, port: 7421, targetPort: cluster }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gabion-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: router }
---
# The routers write in here which nodes' volumes may hold sandboxes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gabion-nodes
