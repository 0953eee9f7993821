op: batch_norm_eval
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, tails, long_rows, layouts]
    inputs: &layer
      x: {shape: [2, 3, length, 2]}
      mean: &mean {shape: [3], normal: [0, 1]}
      var: &var {shape: [3], uniform: [0.1, 2]}
      weight: {shape: [3], normal: [1, 0.25]}
      bias: {shape: [3], normal: [0, 1]}
  - {name: no_affine, inputs: {x: {shape: [67, 3]}, mean: *mean, var: *var}, attrs: {eps: 0.1}}
  - name: offset_mean
    inputs: {<<: *layer, x: {shape: [67, 3], normal: [100, 1]}, mean: {shape: [3], constant: 100}}
