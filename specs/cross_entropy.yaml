op: cross_entropy
tolerance: {forward: auto, grad: auto}
cases:
  # The length is the number of classes.
  - sets: [reduction, long_batch]
    inputs: &classes {target: {shape: [batch], integers: [0, length]}}
  - {name: each, sets: [ordinary, magnitudes], inputs: *classes, attrs: {reduction: none}}
  - {name: summed, sets: [long_batch], inputs: *classes, attrs: {reduction: sum}}
  - name: many_zeros
    inputs: {x: {shape: [70000, 4], constant: 0}, target: {shape: [70000], constant: 0}}
    cotangent: {constant: 1024}
