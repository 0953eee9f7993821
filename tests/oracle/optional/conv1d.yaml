op: conv1d
cases:
  - {name: no_bias, inputs: {x: {shape: [2, 2, 9]}, weight: {shape: [3, 2, 3]}}}
