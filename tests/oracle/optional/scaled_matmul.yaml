op: scaled_matmul
cases:
  - {name: small_rows, inputs: {x: {shape: [6, 64]}, y: {shape: [64, 48]}, x_scale: {shape: [6, 1]}, y_scale: {shape: [1, 48]}}}
  - {name: small_tiles, inputs: {x: {shape: [6, 64]}, y: {shape: [64, 40]}, x_scale: {shape: [2, 2]}, y_scale: {shape: [2, 3]}}}
