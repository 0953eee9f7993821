op: weight_only_matmul
tolerance: {forward: auto, grad: auto}
x-parts:
  - &x {shape: [12, 512]}
  - &int8 {shape: [512, 48], integers: [-128, 128]}
  - &int4 {shape: [256, 48], integers: [0, 256], dtype: uint8}
  - &groups {shape: [4, 48], uniform: &sizes [0.002, 0.05]}
  - &zeros {shape: [4, 48], integers: [0, 16], dtype: uint8}
cases:
  - {name: int8, inputs: {x: *x, weight: *int8, scales: {shape: [1, 48], uniform: *sizes}}}
  # Before it is scaled, the sum is far beyond fp16.
  - name: int8.long_positive
    inputs: {x: {shape: [4, 4096], uniform: [0, 1]}, weight: {shape: [4096, 16], integers: [0, 128]}, scales: {shape: [1, 16], uniform: *sizes}}
  - name: int8.tails
    inputs: {x: {shape: [5, 80]}, weight: {shape: [80, 7], integers: [-128, 128]}, scales: {shape: [1, 7], uniform: *sizes}}
  - {name: int8.groups, inputs: {x: *x, weight: *int8, scales: *groups}}
  - name: int8.zero_points
    inputs: {x: *x, weight: {shape: [512, 48], integers: [0, 256], dtype: uint8}, scales: *groups, zeros: {shape: [4, 48], integers: [96, 160], dtype: uint8}}

  - {name: int4, inputs: {x: *x, weight: *int4, scales: *groups}, attrs: &four {bits: 4}}
  - {name: int4.zero_points, inputs: {x: *x, weight: *int4, scales: *groups, zeros: *zeros}, attrs: *four}
  - {name: int4.offsets, inputs: {x: *x, weight: *int4, scales: *groups, offsets: {shape: [4, 48], normal: [0, 0.05]}}, attrs: *four}
  - {name: int4.groups_of_32, inputs: {x: *x, weight: *int4, scales: {shape: [16, 48], uniform: *sizes}}, attrs: *four}
  - {name: int4.one_row, inputs: {x: {shape: [1, 512]}, weight: *int4, scales: *groups}, attrs: *four}
  - {name: int4.outliers, inputs: {x: {shape: [12, 512], scaled: {start: 3, step: 32, by: 60}}, weight: *int4, scales: *groups}, attrs: *four}
  - name: int4.long_positive
    inputs: {x: {shape: [4, 4096], uniform: [0, 1]}, weight: {shape: [2048, 16], integers: [0, 256], dtype: uint8}, scales: {shape: [32, 16], uniform: *sizes}, zeros: {shape: [32, 16], integers: [0, 2], dtype: uint8}}
    attrs: *four
