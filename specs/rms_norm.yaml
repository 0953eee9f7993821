op: rms_norm
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction, long_batch]
    inputs:
      weight: {shape: [length], normal: [1, 0.25]}
  - name: own_eps
    inputs:
      x: {shape: [16, 67], normal: [0, 0.1]}
      weight: {shape: [67], normal: [1, 0.25]}
    attrs: {eps: 0.01}
  # The squares fit fp32, but the cube of the reciprocal root, which a backward may take, does not.
  - name: tiny_scale
    inputs:
      x: {shape: [16, 67], normal: [0, 1e15]}
      weight: {shape: [67], normal: [1, 0.25]}
    dtypes: [bf16, fp32]
