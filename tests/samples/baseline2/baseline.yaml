# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error`: the share of the tight budget used. `outside`, `unbounded`: elements beyond it, or NaN.
format: 2
seed: 0
threads: auto
note: "A sample of format 2. Never edit it."
findings:
  matmul/long/torch/cuda/fp16/out: {status: fail, reason: over_budget, noise: 9.6, error: 0.21, outside: 0, spec: specs/matmul.yaml}
  "sum/ones:axis=0/numpy/cpu/fp16/out": {status: fail, reason: over_budget, error: 1600, outside: 2}
measured:
  matmul/torch/cuda/fp16: [forward, grad]
  sum/numpy/cpu/fp16: [forward]
unsupported:
  sum/numpy/cpu/fp16: [grad]
unpooled:
  sum/numpy/cpu/fp16: [forward]
