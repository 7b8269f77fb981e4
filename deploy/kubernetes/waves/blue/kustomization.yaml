apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../wave
components:
  - ../../wiring
  # Without ../../warm, this wave has pods only while its runs have work.
# Keep the quotes: without them, YAML reads some git SHAs as numbers.
nameSuffix: "-blue"
images:
  - {name: driftway-app, newName: shop, newTag: "blue"}
configMapGenerator:
  - name: wave
    literals: [marker=blue]
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
