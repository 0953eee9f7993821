op: instance_norm
cases:
  - {name: no_affine, inputs: {x: {shape: [2, 4, 67]}}}
