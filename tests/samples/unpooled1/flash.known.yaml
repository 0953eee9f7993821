# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error`: the share of the tight budget used. `outside`, `unbounded`: elements beyond it, or NaN.
format: 1
seed: 0
threads: auto
findings:
  attention/keys1024/builtin/cpu/bf16/out: {status: warn, reason: stepwise_rounding, error: 1.5, outside: 38, spec: attention.yaml}
measured:
  attention/builtin/cpu/bf16: [forward]
unsupported:
  attention/builtin/cpu/bf16: [grad]
