op: softplus
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
  - {name: sharp, sets: [every_pattern], attrs: {beta: 3}}
  # The true result, 726,818, is beyond fp16: inf is right.
  - {name: flat, inputs: {x: {values: [2]}}, attrs: {beta: 9.5367431640625e-07}}
