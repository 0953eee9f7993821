op: prelu
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [unary, long_batch]   # the slopes' gradient sums over the batch
    inputs: {x: {shape: [batch, length, 1]}, weight: {shape: [length], uniform: [0.1, 0.4]}}
