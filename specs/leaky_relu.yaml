op: leaky_relu
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
  - {name: steep, sets: [ordinary], attrs: {negative_slope: 0.2}}
