op: huber_loss
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, tails, long_rows, very_long_rows, magnitudes, layouts]
  - name: each
    sets: [ordinary, every_pattern, special_values]
    attrs: {reduction: none}
  - {name: summed, sets: [long_rows], attrs: {reduction: sum}}
  - {name: delta, sets: [ordinary], attrs: {delta: 0.3, reduction: none}}
