apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: driftway
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: worker
    driftway/marker: blue
spec:
  scaleTargetRef:
    name: driftway
  minReplicaCount: 0
  maxReplicaCount: 10
  # Demand looks a minute ahead, so a pod is up before a timer is due.
  pollingInterval: 10
  cooldownPeriod: 120
  # While KEDA cannot query Postgres, keep the pods that are running, and at least one.
  fallback:
    failureThreshold: 3
    replicas: 1
    behavior: currentReplicasIfHigher
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's default adds a prefix, which takes a name with a full git SHA over 63 characters.
      name: driftway
  triggers:
    - type: postgresql
      authenticationRef:
        name: driftway
      metadata:
        # The schema is DW_NAMESPACE. KEDA treats NULL as an error, hence the coalesce.
        query: SELECT coalesce(sum(total), 0) FROM driftway.demand('default', 'blue')
        # The demand per pod, which each queue copies from DW_THREAD_SLOTS. With a higher target,
        # activities would wait for a slot and no pod would be added.
        targetQueryValue: "64"
        # Any demand above zero starts the first pod.
        activationTargetQueryValue: "0"
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: driftway
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: worker
    driftway/marker: blue
spec:
  secretTargetRef:
    # Not DW_DATABASE_URL: KEDA has a different driver, and runs in a different namespace.
    - {parameter: connection, name: driftway-keda, key: connection}
