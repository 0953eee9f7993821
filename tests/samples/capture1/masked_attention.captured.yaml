# Written by `ampcheck capture`, and yours to edit. A case stands for `calls` calls that are alike.
# The tensors named under `statistics` are drawn at random: they are not the model's data.
format: 1
op: masked_attention
dtypes: [bf16]
places: [cpu]
cases:
- name: "Sequential.0"
  captured:
    calls: 2
    modules:
    - "Sequential.0"
    - "Sequential.1"
  dtypes: [bf16]
  inputs:
    q: {shape: [1, 2, 4, 4], strides: [96, 12, 24, 1], file: captured-tensors/977dd828bc4899ff.npy}
    k: {shape: [1, 2, 4, 4], strides: [96, 12, 24, 1], file: captured-tensors/73dffac86d12245b.npy}
    v: {shape: [1, 2, 4, 4], strides: [96, 12, 24, 1], file: captured-tensors/8eeb72988a3bda06.npy}
    mask: {shape: [1, 4], dtype: bool, values: [true, true, true, false]}
  attrs: {scale: null}
  cotangent: {file: captured-tensors/3ce52c88b4c2af59.npy}
  gradients: [q, k, v]
