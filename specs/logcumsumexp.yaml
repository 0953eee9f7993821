op: logcumsumexp
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [rows]
  # Libraries have other kernels for an axis that is not the last.
  - name: axis0
    sets: [ordinary]
    inputs: {x: {shape: [length, batch]}}
    attrs: {axis: 0}
