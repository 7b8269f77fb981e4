# Copies a wave's marker to wherever it is needed, so that workers and scalers cannot disagree.
# Each target already holds a string. In a field that kustomize creates, it would write a marker
# such as the git SHA 1234567 as a number, which Kubernetes refuses.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: ConfigMap, name: wave, fieldPath: data.marker}
    targets:
      - select: {labelSelector: app.kubernetes.io/name=driftway}
        fieldPaths: [metadata.labels.driftway/marker]
      - select: {kind: Deployment}
        fieldPaths:
          - spec.selector.matchLabels.driftway/marker
          - spec.template.metadata.labels.driftway/marker
      - select: {kind: PodDisruptionBudget}
        fieldPaths: [spec.selector.matchLabels.driftway/marker]
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=DW_V2_CURRENT_COMPATIBILITY].value"]
      - select: {kind: Job}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=DW_V2_CURRENT_COMPATIBILITY].value"]
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: "'", index: 3}
