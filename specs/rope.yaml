op: rope
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, tails, magnitudes, special_values, layouts]
    inputs:
      x: {shape: [2, 2, length, 16]}
      cos: &table {shape: [length, 8], uniform: [-1, 1]}
      sin: *table
  # The tables' gradients sum over batch and heads.
  - name: many_heads
    inputs: {x: {shape: [4099, 2, 4], uniform: [0, 1]}, cos: &small {shape: [2, 2]}, sin: *small}
    cotangent: {constant: 1}
