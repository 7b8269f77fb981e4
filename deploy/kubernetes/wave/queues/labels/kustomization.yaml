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
  - source:
      kind: Deployment
      fieldPath: spec.template.spec.containers.0.env.[name=DW_THREAD_SLOTS].value
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.targetQueryValue]
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: driftway}
      spec:
        template:
          spec:
            containers:
              - name: dw
                env:
                  - {name: DW_ONLY, value: activities}
                  - {name: DW_THREAD_SLOTS, value: "4"}
