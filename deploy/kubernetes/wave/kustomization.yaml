# The resources common to all waves. To add a queue, copy a folder in queues/ and list it here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - migrate.yaml
  - check.yaml
  - queues/default
  - queues/labels
