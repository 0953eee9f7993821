op: acosh
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
  - {name: in_domain, inputs: {x: {shape: [16, 67], uniform: [1, 10]}}}
