apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../worker
nameSuffix: -labels
labels:
  - pairs: {driftway/queue: labels}
    includeSelectors: true
replacements:
  - source: {kind: Deployment, fieldPath: metadata.labels.driftway/queue}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=DW_QUEUES].value"]
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: "'", index: 1}
# A pod runs four of these activities at once, so a demand of eight is enough to add one.
patches:
  - target: {kind: Deployment}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: DW_ONLY, value: activities}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: DW_THREAD_SLOTS, value: "4"}
  - target: {kind: ScaledObject}
    patch: |-
      - {op: replace, path: /spec/triggers/0/metadata/targetQueryValue, value: "8"}
