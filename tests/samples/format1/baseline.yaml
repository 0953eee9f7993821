# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error` is the share of the tight budget used, and `outside` counts the elements beyond it.
format: 1
seed: 0
note: A sample of format 1. Never edit it.
findings:
  "sum/ones:axis=0/numpy/cpu/fp16/out": {status: fail, reason: over_budget, error: 1600, outside: 2, note: "NumPy sums off the last axis in fp16."}
  mine/a/torch/cuda/bf16/grad:x: {status: warn, reason: stepwise_rounding, error: .inf, outside: 3, varies: true, spec: specs/mine.yaml}
measured:
  mine/torch/cuda/bf16: [forward, grad]
  sum/numpy/cpu/fp16: [forward]
unsupported:
  sum/numpy/cpu/fp16: [grad]
