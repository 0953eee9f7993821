# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error`: the share of the tight budget used. `outside`, `unbounded`: elements beyond it, or NaN.
format: 1
seed: 0
threads: auto
findings:
measured:
  matmul/builtin/cpu/fp16: [forward]
unsupported:
  matmul/builtin/cpu/fp16: [grad]
