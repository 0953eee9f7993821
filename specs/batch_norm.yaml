op: batch_norm
tolerance: {forward: auto, grad: auto}
cases:
  # The statistics run over the first axis, so that is the length.
  - sets: [reduction]
    inputs:
      x: {shape: [length, batch]}
      weight: {shape: [batch], normal: [1, 0.25]}
      bias: {shape: [batch], normal: [0, 1]}
  - name: images
    sets: [ordinary, long_rows, constants, layouts]
    inputs:
      x: {shape: [2, 3, length, 2]}
      weight: {shape: [3], normal: [1, 0.25]}
      bias: {shape: [3], normal: [0, 1]}
  - name: own_eps
    inputs:
      x: {shape: [67, 4], normal: [0, 0.1]}
      weight: {shape: [4], normal: [1, 0.25]}
      bias: {shape: [4]}
    attrs: {eps: 0.01}
