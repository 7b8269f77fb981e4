# For the wave that gets new runs: it keeps a pod, to be promoted, answer at once and be scraped.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ScaledObject}
    patch: |-
      - {op: replace, path: /spec/minReplicaCount, value: 1}
