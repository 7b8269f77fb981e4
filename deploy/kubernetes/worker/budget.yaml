apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: driftway
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: worker
    driftway/marker: blue
spec:
  # With minAvailable, a wave of one pod would prevent its node from ever draining.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: driftway
      app.kubernetes.io/component: worker
      driftway/marker: blue
