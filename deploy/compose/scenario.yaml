format: 1
warmup: 10s
timeout: 10s
seed: 1
duration: 60s
workloads:
- model: resnet50
  name: resnet50
  rate: 300.0
  slo:
    p99: 50ms
    max_errors: 0.01
- model: distilbert
  name: distilbert
  rate: 400.0
  slo:
    p99: 30ms
    max_errors: 0.01
endpoints:
- url: 127.0.0.1:24387
  name: model-distilbert
  models:
  - distilbert
  behind:
  - url: 127.0.0.1:8011
    gpu: 0
    slice: 2g.20gb
  - url: 127.0.0.1:8021
    gpu: 0
    slice: 2g.20gb
- url: 127.0.0.1:8001
  name: triton-0-3g-40gb
  models:
  - resnet50
  gpu: 0
  slice: 3g.40gb
  weight: 3.0
