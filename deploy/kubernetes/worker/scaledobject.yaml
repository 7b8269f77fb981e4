apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: driftway
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: worker
spec:
  scaleTargetRef:
    name: driftway
  minReplicaCount: 0
  maxReplicaCount: 10
  # Demand looks a minute ahead, so a pod is up before a timer is due.
  pollingInterval: 10
  cooldownPeriod: 120
  triggers:
    - type: postgresql
      authenticationRef:
        name: driftway
      metadata:
        # The schema is DW_NAMESPACE. KEDA treats NULL as an error, hence the coalesce.
        query: SELECT coalesce(sum(total), 0) FROM driftway.demand('default', 'blue')
        # The target demand per pod. Any demand above zero starts the first pod.
        targetQueryValue: "200"
        activationTargetQueryValue: "0"
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: driftway
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: worker
spec:
  secretTargetRef:
    - {parameter: connection, name: driftway, key: DW_DATABASE_URL}
