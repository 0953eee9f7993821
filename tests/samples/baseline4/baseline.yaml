# Known findings. `ampcheck report --update-baseline` rewrites this file and keeps each `note`.
# `error`: the share of the tight budget used. `outside`, `unbounded`: elements beyond it, or NaN.
format: 4
seed: 0
threads: auto
catalogue: "5361c685"
findings:
  double/advice/builtin/cpu/fp16/out: {status: error, reason: exception, cause: "AttributeError: 'numpy.ndarray' object has no attribute 'contiguous'", spec: spec.yaml}
  double/advice_cut_off/builtin/cpu/fp16/out: {status: error, reason: exception, cause: "TypeError: a long message a long message a long message a long message a long message a long message a long message a long message a long message a long message a long...", spec: spec.yaml}
  double/device_fault/builtin/cpu/fp16/out: {status: error, reason: exception, cause: "RuntimeError: CUDA error: an illegal memory access was encountered", unknown: [device_fault], spec: spec.yaml}
  double/reuses_its_output/builtin/cpu/fp16/out: {status: fail, reason: input_modified, cause: "The kernel changed x.", behind: [output_overwritten], unknown: [output_overwritten, unrepeatable, frozen_input], noise: 1, error: 0, outside: 0, spec: spec.yaml}
  double/writes_outside/builtin/cpu/fp16/out: {status: fail, reason: wrote_outside, cause: "The kernel wrote to the memory after x.", unknown: [wrong_device, input_modified, output_overwritten, unrepeatable, frozen_input], noise: 1, error: 0, outside: 0, spec: spec.yaml}
measured:
  double/builtin/cpu/fp16: [forward]
unsupported:
checks:
  double/advice/builtin/cpu/fp16: {tensors: [out], digest: "06db2dcf", spec: spec.yaml, kernel: kernel.py:double}
  double/advice_cut_off/builtin/cpu/fp16: {tensors: [out], digest: "465a3abc", spec: spec.yaml, kernel: kernel.py:double}
  double/device_fault/builtin/cpu/fp16: {tensors: [out], digest: "9ec26b7c", spec: spec.yaml, kernel: kernel.py:double}
  double/reuses_its_output/builtin/cpu/fp16: {tensors: [out], digest: "071ae51e", spec: spec.yaml, kernel: kernel.py:double}
  double/writes_outside/builtin/cpu/fp16: {tensors: [out], digest: "92275003", spec: spec.yaml, kernel: kernel.py:double}
end: true
