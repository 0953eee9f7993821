op: cumsum
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction]
  # Libraries have other kernels for an axis that is not the last.
  - name: axis0
    sets: [ordinary, long_rows]
    inputs: {x: {shape: [length, batch]}}
    attrs: {axis: 0}
  - {name: ones, inputs: {x: {shape: [4096], constant: 1}}}
