op: linear
cases:
  - {name: no_bias, sets: [ordinary], inputs: {weight: {shape: [3, length]}}}
