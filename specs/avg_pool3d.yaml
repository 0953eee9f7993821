op: avg_pool3d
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
  - name: huge_window
    inputs: {x: {shape: [1, 1, 42, 42, 42], constant: 3}}
    attrs: {kernel_size: 42}
    cotangent: {constant: 1024}
