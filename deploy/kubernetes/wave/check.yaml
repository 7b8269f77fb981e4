# Replays the open runs of every compatibility marker. The first wave has no runs to replay.
apiVersion: batch/v1
kind: Job
metadata:
  name: driftway-check
  labels:
    app.kubernetes.io/name: driftway
    app.kubernetes.io/component: check
    driftway/marker: blue
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: dw
          image: driftway-app
          args: [check, --marker, "*", --allow-empty]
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
