apiVersion: apps/v1
kind: Deployment
metadata:
  name: driftway
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: worker
    driftway/marker: blue
spec:
  # replicas is omitted because KEDA sets it.
  selector:
    matchLabels:
      app.kubernetes.io/name: driftway
      app.kubernetes.io/component: worker
      driftway/marker: blue
  template:
    metadata:
      labels:
        app.kubernetes.io/name: driftway
        app.kubernetes.io/component: worker
        driftway/marker: blue
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # DW_DRAIN, plus time to return unfinished activities to the queue.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: dw
          image: driftway-app
          args: [worker]
          envFrom:
            - secretRef: {name: driftway}
          env:
            - {name: DW_V2_CURRENT_COMPATIBILITY, value: blue}
            - {name: DW_QUEUES, value: default}
            - {name: DW_THREAD_SLOTS, value: "64"}
            - {name: DW_HTTP, value: "0.0.0.0:9464"}
            - {name: DW_DRAIN, value: "25"}
            - {name: DW_MIGRATE, value: "false"}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
