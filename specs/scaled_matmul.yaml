op: scaled_matmul
dtypes: [e4m3]
tolerance: {forward: auto, grad: auto}
# y is column-major, as tensor cores take it. The scales differ enough for a wrong one to show.
x-parts:
  - &x {shape: [48, 512], normal: [0, 3]}
  - &y {shape: [512, 32], normal: [0, 3], layout: transposed}
  - &wide_y {shape: [512, 256], normal: [0, 3], layout: transposed}
  - &positive_x {shape: [32, 4096], uniform: [0, 1]}
  - &positive_y {shape: [4096, 32], uniform: [0, 1], layout: transposed}
  - &one {shape: [], uniform: &sizes [0.002, 0.05]}
cases:
  - {name: tensor, inputs: {x: *x, y: *y, x_scale: *one, y_scale: *one}}
  # An fp8 tensor core whose sums are never added into fp32 loses several percent here.
  - {name: tensor.long_positive, inputs: {x: *positive_x, y: *positive_y, x_scale: *one, y_scale: *one}}
  # Before it is scaled, the sum is far beyond fp16.
  - name: tensor.full_range
    inputs: {x: {shape: [16, 512], normal: [0, 150]}, y: {shape: [512, 32], normal: [0, 150], layout: transposed}, x_scale: *one, y_scale: *one}
    dtypes: [e4m3, e5m2, e4m3fnuz, e5m2fnuz]
  - name: tensor.subnormal
    inputs: {x: {shape: [16, 512], normal: [0, 0.005]}, y: *y, x_scale: *one, y_scale: *one}
    dtypes: [e4m3, e4m3fnuz]
  - {name: tensor.nan, inputs: {x: {shape: [16, 512], special: [nan], special_at: [middle]}, y: *y, x_scale: *one, y_scale: *one}}

  - {name: rows, inputs: {x: *x, y: *y, x_scale: {shape: [48, 1], uniform: *sizes}, y_scale: {shape: [1, 32], uniform: *sizes}}}
  # Here the scales of rows and of columns could be taken for each other.
  - {name: rows.long_positive, inputs: {x: *positive_x, y: *positive_y, x_scale: {shape: [32, 1], uniform: *sizes}, y_scale: {shape: [1, 32], uniform: *sizes}}}
  - {name: rows.one_row, inputs: {x: {shape: [1, 512]}, y: *y, x_scale: {shape: [1, 1], uniform: *sizes}, y_scale: {shape: [1, 32], uniform: *sizes}}}
  - name: rows.short
    inputs: {x: {shape: [16, 128]}, y: {shape: [128, 32], layout: transposed}, x_scale: {shape: [16, 1], uniform: *sizes}, y_scale: {shape: [1, 32], uniform: *sizes}}
  - name: rows.tails
    inputs: {x: {shape: [67, 272]}, y: {shape: [272, 48], layout: transposed}, x_scale: {shape: [67, 1], uniform: *sizes}, y_scale: {shape: [1, 48], uniform: *sizes}}

  - {name: blocks, inputs: {x: *x, y: *y, x_scale: {shape: [48, 4], uniform: *sizes}, y_scale: {shape: [4, 32], uniform: *sizes}}}
  - {name: tiles, inputs: {x: *x, y: *wide_y, x_scale: {shape: [48, 4], uniform: *sizes}, y_scale: {shape: [4, 2], uniform: *sizes}}}
  # Square scales keep their shape when they are transposed.
  - name: tiles.square
    inputs: {x: {shape: [2, 256]}, y: {shape: [256, 256], layout: transposed}, x_scale: {shape: [2, 2], uniform: *sizes}, y_scale: {shape: [2, 2], uniform: *sizes}}
  - name: tiles.narrow
    inputs: {x: {shape: [12, 256]}, y: {shape: [256, 16], layout: transposed}, x_scale: {shape: [12, 2], uniform: *sizes}, y_scale: {shape: [2, 1], uniform: *sizes}}
  - name: tiles.ragged
    inputs: {x: {shape: [5, 304]}, y: {shape: [304, 144], layout: transposed}, x_scale: {shape: [5, 3], uniform: *sizes}, y_scale: {shape: [3, 2], uniform: *sizes}}
  - name: tiles.long_positive
    inputs: {x: {shape: [8, 4096], uniform: [0, 1]}, y: {shape: [4096, 128], uniform: [0, 1], layout: transposed}, x_scale: {shape: [8, 32], uniform: *sizes}, y_scale: {shape: [32, 1], uniform: *sizes}}

  - name: mx
    inputs: {x: *x, y: *y, x_scale: {shape: [48, 16], uniform: *sizes, dtype: e8m0}, y_scale: {shape: [16, 32], uniform: *sizes, dtype: e8m0}}
  # NVFP4's block scales. Its tensor scales only multiply the result.
  - name: nvfp4
    inputs: {x: *x, y: *y, x_scale: {shape: [48, 32], uniform: [1, 448], dtype: e4m3}, y_scale: {shape: [32, 32], uniform: [1, 448], dtype: e4m3}}
    dtypes: [e2m1]
