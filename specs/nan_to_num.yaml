op: nan_to_num
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
  - {name: own, sets: [special_values], attrs: {nan: 0.1, posinf: 1000, neginf: -0.7}}
