op: baddbmm
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, tails, long_rows, layouts]
    inputs: &batch
      bias: {shape: [2, batch, 3], normal: [0, 1]}
      x: {shape: [2, batch, length]}
      y: {shape: [2, length, 3]}
  - {name: scaled, sets: [ordinary], inputs: *batch, attrs: {beta: 0.3, alpha: 0.1}}
