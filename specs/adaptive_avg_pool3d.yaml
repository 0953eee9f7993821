op: adaptive_avg_pool3d
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [ordinary, constants, magnitudes, special_values, layouts]
    inputs: {x: {shape: [1, batch, 2, 2, length]}}
    attrs: {output_size: 1}
  - {name: uneven, inputs: {x: {shape: [2, 3, 7, 7, 7]}}, attrs: {output_size: 3}}
  - {name: big_window, inputs: {x: {shape: [1, 2, 16, 16, 17], uniform: [0, 1]}}, sweep: {output_size: [1, 2]}}
  - name: huge_window
    inputs: {x: {shape: [1, 1, 42, 42, 42], constant: 3}}
    attrs: {output_size: 1}
    cotangent: {constant: 1024}
