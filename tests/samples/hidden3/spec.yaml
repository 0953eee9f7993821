op: double
reference: kernel.py:reference
kernel: kernel.py:double
dtypes: fp16
places: cpu
cases:
  - {name: advice, inputs: {x: {shape: [3]}}, gradients: []}
  - {name: advice_cut_off, inputs: {x: {shape: [4]}}, gradients: []}
  - {name: device_fault, inputs: {x: {shape: [5]}}, gradients: []}
  - {name: reuses_its_output, inputs: {x: {shape: [6]}}, gradients: []}
  - {name: writes_outside, inputs: {x: {shape: [7]}}, gradients: []}
