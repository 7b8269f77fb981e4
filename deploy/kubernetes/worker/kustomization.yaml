# The workers of one queue in one wave. Each queue and each wave fills in its own name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - scaledobject.yaml
  - budget.yaml
configurations:
  - references.yaml
