op: swiglu
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [binary, every_pattern]
