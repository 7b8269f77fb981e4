apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: driftway
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: worker
spec:
  # Not minAvailable, with which a wave of one pod would keep its node from ever draining.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: driftway
      app.kubernetes.io/component: worker
