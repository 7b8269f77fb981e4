apiVersion: batch/v1
kind: Job
metadata:
  name: driftway-migrate
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: migrate
    driftway/marker: blue
spec:
  backoffLimit: 4
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: dw
          image: driftway-app
          args: ["db:migrate"]
          envFrom:
            - secretRef: {name: driftway}
          env:
            - {name: DW_V2_CURRENT_COMPATIBILITY, value: blue}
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
