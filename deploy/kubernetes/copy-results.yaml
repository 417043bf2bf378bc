apiVersion: v1
kind: Pod
metadata:
  name: migload-copy-results
  namespace: migload
  labels:
    app.kubernetes.io/name: migload-copy-results
    app.kubernetes.io/component: copy
    app.kubernetes.io/part-of: migload
spec:
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    fsGroup: 1000
    seccompProfile:
      type: RuntimeDefault
  containers:
  - name: copy
    image: migload:0.1.0
    command:
    - sleep
    - "86400"
    resources:
      requests:
        cpu: 100m
        memory: 256Mi
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop:
        - ALL
    volumeMounts:
    - name: files
      mountPath: /results
  restartPolicy: Never
  terminationGracePeriodSeconds: 0
  volumes:
  - name: files
    persistentVolumeClaim:
      claimName: migload-results
