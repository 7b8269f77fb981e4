apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../wave
components:
  - ../../wiring
  - ../../warm # Take this out once a later wave is promoted.
# Keep the quotes: without them, YAML reads some git SHAs as numbers.
nameSuffix: "-green"
images:
  - {name: driftway-app, newName: shop, newTag: "green"}
configMapGenerator:
  - name: wave
    literals: [marker=green]
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
