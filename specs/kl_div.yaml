op: kl_div
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, tails, long_rows, very_long_rows, magnitudes, layouts]
    inputs: &target {target: {shape: [batch, length], uniform: [0, 1]}}
  - name: each
    sets: [ordinary, every_pattern, special_values]
    inputs: *target
    attrs: {reduction: none}
  - {name: summed, sets: [long_rows], inputs: *target, attrs: {reduction: sum}}
  - name: impossible_classes
    inputs: {x: {shape: [16, 67], uniform: [-9, 0]}, target: {shape: [16, 67], values: [0, 0.25]}}
