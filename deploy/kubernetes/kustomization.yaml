# Every wave at once. docs/deploy.md applies them one at a time.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - waves/blue
  - waves/green
