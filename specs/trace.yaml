op: trace
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, tails, constants, special_values, layouts]
    inputs: {x: {shape: [length, length]}}
  - {name: long, inputs: {x: {shape: [515, 515], uniform: [0, 1]}}}
  - {name: comes_back, inputs: {x: {values: [[6e4, 0, 0], [0, 6e4, 0], [0, 0, -6e4]]}}}
