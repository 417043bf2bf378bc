# Enough traffic for several GPUs, to plan with ../made-up-profile.csv and then price on spot capacity.
workloads:
  - {model: resnet50, rate: 5000, slo: {p99: 60ms}}
  - {model: bert, rate: 1500, slo: {p99: 100ms}}
