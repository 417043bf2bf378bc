# The source of the examples in this folder. docs/deploy.md has the commands that write them.
duration: 60s
warmup: 10s
model_repository: ../model_repository
models:
  resnet50: resnet50
  distilbert: distilbert
workloads:
  - {model: resnet50, rate: 300, slo: {p99: 50ms}}
  - {model: distilbert, rate: 400, slo: {p99: 30ms}}
layouts:
  split:
    - {slice: 3g.40gb, models: [resnet50], max_batch: 16, queue_delay: 1ms}
    - {slice: 2g.20gb, count: 2, models: [distilbert]}
