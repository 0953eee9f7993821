# Written by `ampcheck capture`, and yours to edit. A case stands for `calls` calls that are alike.
# The tensors named under `statistics` are drawn at random: they are not the model's data.
format: 1
op: cross_entropy
dtypes: [fp32]
places: [cpu]
cases:
- name: "sample.py:12"
  captured:
    calls: 1
    modules:
    - "sample.py:12"
  dtypes: [fp32]
  inputs:
    x: {shape: [4, 8], file: captured-tensors/ce8c95859c53ddf8.npy}
    target: {shape: [4], dtype: int64, values: [1, 2, -100, 3]}
  attrs: {reduction: mean, ignore_index: -100}
  cotangent: {values: [1.0]}
  gradients: [x]
