# Keeps one pod running for the wave that gets new runs. The wave needs a live worker to be
# promoted, to respond without a cold start, and to report metrics.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ScaledObject}
    patch: |-
      - {op: replace, path: /spec/minReplicaCount, value: 1}
