apiVersion: v1
kind: Namespace
metadata:
  name: migload
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: migload-results
  namespace: migload
  labels:
    app.kubernetes.io/name: migload-results
    app.kubernetes.io/component: storage
    app.kubernetes.io/part-of: migload
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: migload-models
  namespace: migload
  labels:
    app.kubernetes.io/name: migload-models
    app.kubernetes.io/component: storage
    app.kubernetes.io/part-of: migload
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 20Gi
