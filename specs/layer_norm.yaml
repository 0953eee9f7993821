op: layer_norm
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction, long_batch]
    inputs:
      weight: {shape: [length], normal: [1, 0.25]}
      bias: {shape: [length], normal: [0, 1]}
  - name: bias_sum
    inputs:
      x: {shape: [4096, 2], values: [1, -1]}
      weight: {shape: [2], constant: 1}
      bias: {shape: [2], constant: 0}
    cotangent: {constant: 1}
  - name: own_eps
    inputs:
      x: {shape: [16, 67], normal: [0, 0.1]}
      weight: {shape: [67], normal: [1, 0.25]}
      bias: {shape: [67]}
    attrs: {eps: 0.01}
