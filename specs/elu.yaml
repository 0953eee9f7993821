op: elu
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
  - {name: alpha, sets: [ordinary], attrs: {alpha: 0.3}}
