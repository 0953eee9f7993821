op: asinh
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
