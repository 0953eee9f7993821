op: layer_norm
cases:
  - {name: no_affine, inputs: {x: {shape: [16, 67]}}}
