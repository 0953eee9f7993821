# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error`: the share of the tight budget used. `outside`, `unbounded`: elements beyond it, or NaN.
format: 1
seed: 0
note: "A sample of format 1. Never edit it."
findings:
  mine/a/torch/cuda/bf16/grad:x: {status: warn, reason: stepwise_rounding, error: 2.5, outside: 3, unbounded: 1, varies: true, max_abs: 0.25, spec: specs/mine.yaml}
  "sum/ones:axis=0/numpy/cpu/fp16/out": {status: fail, reason: over_budget, error: 1600, outside: 2, note: "NumPy sums off the last axis in fp16."}
measured:
  mine/torch/cuda/bf16: [forward, grad]
  sum/numpy/cpu/fp16: [forward]
unsupported:
  sum/numpy/cpu/fp16: [grad]
