op: avg_pool2d
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, constants, magnitudes, special_values, layouts]
    inputs: {x: {shape: [1, batch, 2, length]}}
    attrs: {kernel_size: [2, 1]}
  - name: overlapping
    inputs: {x: {shape: [2, 3, 7, 7]}}
    attrs: {kernel_size: 3, padding: 1}
    sweep: {stride: [1, 2]}
  - {name: big_window, inputs: {x: {shape: [1, 2, 64, 65], uniform: [0, 1]}}, attrs: {kernel_size: [64, 65]}}
  - name: huge_window
    inputs: {x: {shape: [1, 1, 265, 265], constant: 3}}
    attrs: {kernel_size: 265}
    cotangent: {constant: 1024}
