op: conv2d
cases:
  - {name: no_bias, inputs: {x: {shape: [2, 2, 5, 5]}, weight: {shape: [3, 2, 3, 3]}}}
