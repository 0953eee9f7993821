op: batch_norm
cases:
  - {name: no_affine, inputs: {x: {shape: [67, 4]}}}
