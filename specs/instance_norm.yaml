op: instance_norm
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction, long_batch]
    inputs:
      x: {shape: [batch, 2, length]}
      weight: {shape: [2], normal: [1, 0.25]}
      bias: {shape: [2], normal: [0, 1]}
  - name: own_eps
    inputs:
      x: {shape: [4, 2, 67], normal: [0, 0.1]}
      weight: {shape: [2], normal: [1, 0.25]}
      bias: {shape: [2]}
    attrs: {eps: 0.01}
