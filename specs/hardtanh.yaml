op: hardtanh
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
  - {name: relu6, sets: [every_pattern], attrs: {min: 0, max: 6}}
