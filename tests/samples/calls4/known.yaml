# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error`: the share of the tight budget used. `outside`, `unbounded`: elements beyond it, or NaN.
format: 4
seed: 0
threads: auto
findings:
  "sample.py::test_sum#2::sum/arrays/python/cpu/fp16/out": {status: fail, reason: over_budget, noise: 1800, error: 1600, outside: 2, spec: sample.py}
measured:
  "sample.py::test_sum#2::sum/python/cpu/fp16": [forward]
  "sample.py::test_sum::sum/python/cpu/fp16": [forward]
unsupported:
checks:
  "sample.py::test_sum#2::sum/arrays/python/cpu/fp16": {tensors: [out], digest: "7271f9c2", spec: sample.py}
  "sample.py::test_sum::sum/arrays/python/cpu/fp16": {tensors: [out], digest: "7271f9c2", spec: sample.py}
calls:
  "sample.py::test_sum": {arguments: "axis=1"}
  "sample.py::test_sum#2": {arguments: "axis=1", values: b4575924}
end: true
