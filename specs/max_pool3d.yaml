op: max_pool3d
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, constants, magnitudes, special_values, layouts]
    inputs: {x: {shape: [1, batch, 2, 2, length]}}
    attrs: {kernel_size: [2, 2, 1]}
  - name: overlapping
    inputs: {x: {shape: [2, 3, 7, 7, 7]}}
    attrs: {kernel_size: 3, padding: 1}
    sweep: {stride: [1, 2]}
  - {name: big_window, inputs: {x: {shape: [1, 2, 16, 16, 17], uniform: [0, 1]}}, attrs: {kernel_size: [16, 16, 17]}}
  # One peak wins hundreds of windows, and its gradient sums them all.
  - name: one_peak
    inputs: {x: {shape: [1, 1, 13, 13, 13], special: [9], special_at: [middle]}}
    attrs: {kernel_size: 7, stride: 1}
    cotangent: {constant: 1}
  # The padding must lose to every value.
  - name: low_values
    inputs: {x: {shape: [1, 2, 5, 5, 5], uniform: [-6e4, -2e4]}}
    attrs: {kernel_size: 3, stride: 3, padding: 1}
