apiVersion: v1
kind: ConfigMap
metadata:
  name: migload-mig-config
  namespace: gpu-operator
  labels:
    app.kubernetes.io/name: migload-mig-config
    app.kubernetes.io/component: mig
    app.kubernetes.io/part-of: migload
data:
  config.yaml: |
    version: v1
    mig-configs:
      migload-d1974899:
      - devices:
        - 0
        mig-enabled: true
        mig-devices:
          3g.40gb: 1
          2g.20gb: 2
      - devices:
        - 1
        - 2
        - 3
        - 4
        - 5
        - 6
        - 7
        - 8
        - 9
        - 10
        - 11
        - 12
        - 13
        - 14
        - 15
        mig-enabled: false
      all-disabled:
      - devices: all
        mig-enabled: false
