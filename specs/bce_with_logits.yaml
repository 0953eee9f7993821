op: bce_with_logits
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, tails, long_rows, very_long_rows, magnitudes, layouts]
    inputs: &target {target: {shape: [batch, length], uniform: [0, 1]}}
  - name: each
    sets: [ordinary, every_pattern, special_values]
    inputs: *target
    attrs: {reduction: none}
  - {name: summed, sets: [long_rows], inputs: *target, attrs: {reduction: sum}}
  # In the tails, the loss is a small difference of large terms.
  - name: hard_labels
    inputs: {x: {exhaustive: true}, target: {shape: [65536], values: [0, 1, 0]}}
    attrs: {reduction: none}
  - {name: tail, inputs: {x: {values: [-6]}, target: {values: [0]}}}
