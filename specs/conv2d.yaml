op: conv2d
tolerance: {forward: auto, grad: auto}
cases:
  # Forward sums over the channels; the weight's gradient sums over batch and positions.
  - sets: [rows, long_batch]
    inputs:
      x: {shape: [batch, length, 2, 1]}
      weight: {shape: [2, length, 2, 1]}
      bias: &bias {shape: [2], normal: [0, 1]}
  - name: wide
    sets: [long_rows]
    inputs: {x: {shape: [1, 2, length, 1]}, weight: {shape: [2, 2, 3, 1]}, bias: *bias}
  - name: windows
    inputs: {x: {shape: [2, 4, 9, 11]}, weight: {shape: [6, 2, 3, 3]}, bias: {shape: [6]}}
    attrs: {groups: 2, padding: 1}
    sweep: {stride: [1, 2], dilation: [1, 2]}
