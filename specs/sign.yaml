op: sign
tolerance: {forward: auto}
cases:
  - sets: [unary]   # `ampcheck list --sets` says what is in a set
