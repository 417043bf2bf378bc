version: v1
mig-configs:
  migload-split:
  - devices:
    - 0
    mig-enabled: true
    mig-devices:
      3g.40gb: 1
      2g.20gb: 2
