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
- url: model-distilbert:8001
  name: model-distilbert
  models:
  - distilbert
  behind:
  - url: triton-distilbert-2g-20gb-fcf5be62-0:8001
    slice: 2g.20gb
  - url: triton-distilbert-2g-20gb-fcf5be62-0:8001
    slice: 2g.20gb
- url: model-resnet50:8001
  name: model-resnet50
  models:
  - resnet50
  slice: 3g.40gb
  weight: 3.0
