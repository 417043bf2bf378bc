format: 1
warmup: 10s
timeout: 10s
seed: 1
duration: 60s
model_repository: ../../model_repository
models:
  resnet50:
    source: resnet50
    folder: ..
  distilbert:
    source: distilbert
    folder: ..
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
layouts:
  split:
    gpus:
    - slices:
      - slice: 3g.40gb
        models:
        - resnet50
        max_batch: 16
        queue_delay: 1ms
      - slice: 2g.20gb
        count: 2
        models:
        - distilbert
devices:
- 0
