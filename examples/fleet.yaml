# For trying simulate, plan and --emulate with made-up-profile.csv, whose times are invented.
duration: 20s
warmup: 2s
workloads:
  - {model: resnet50, rate: 300, slo: {p99: 60ms}}
  - {model: bert, rate: 150, slo: {p99: 100ms}}
layouts:
  sevenths:
    type: a100-80gb
    slices:
      - {slice: 1g.10gb, count: 4, models: [resnet50], max_batch: 8}
      - {slice: 1g.10gb, count: 3, models: [bert], max_batch: 8}
  halves:
    type: a100-80gb
    slices:
      - {slice: 4g.40gb, models: [resnet50], max_batch: 16}
      - {slice: 3g.40gb, models: [bert], max_batch: 16}
