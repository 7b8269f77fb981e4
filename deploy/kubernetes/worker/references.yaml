# Makes kustomize update the references in KEDA's objects when a queue or wave adds a name suffix.
nameReference:
  - kind: Deployment
    fieldSpecs:
      - {kind: ScaledObject, path: spec/scaleTargetRef/name}
      - {kind: ScaledObject, path: spec/advanced/horizontalPodAutoscalerConfig/name}
  - kind: TriggerAuthentication
    fieldSpecs:
      - {kind: ScaledObject, path: spec/triggers/authenticationRef/name}
