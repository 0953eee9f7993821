op: where
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [binary]
    inputs: {condition: &mask {shape: [batch, length], integers: [0, 2]}}
  - {name: broadcast, sets: [long_batch], inputs: {condition: *mask, y: {shape: [length]}}}
  - {name: scalar, sets: [ordinary], inputs: {condition: *mask, y: {scalar: 0.1}}}
