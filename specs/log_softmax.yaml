op: log_softmax
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction]
  # Libraries have other kernels for an axis that is not the last.
  - name: axis0
    sets: [ordinary, long_rows]
    inputs: {x: {shape: [length, batch]}}
    attrs: {axis: 0}
  - {name: zeros70000, inputs: {x: {shape: [70000], constant: 0}}}
