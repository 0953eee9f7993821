op: linear
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction, long_batch]
    inputs: &layer {weight: {shape: [3, length]}, bias: {shape: [3], normal: [0, 1]}}
  - {name: tokens, sets: [ordinary, layouts], inputs: {<<: *layer, x: {shape: [2, batch, length]}}}
