op: lerp
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [binary]
    inputs: {weight: {shape: [batch, length], uniform: [0, 1]}}
  - {name: scalar, sets: [ordinary, magnitudes], inputs: {weight: {scalar: 0.001}}}
  - {name: broadcast, sets: [long_batch], inputs: {weight: {shape: [length], uniform: [0, 1]}}}
