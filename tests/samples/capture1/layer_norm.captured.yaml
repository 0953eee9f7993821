# Written by `ampcheck capture`, and yours to edit. A case stands for `calls` calls that are alike.
# The tensors named under `statistics` are drawn at random: they are not the model's data.
format: 1
op: layer_norm
dtypes: [bf16]
places: [cpu]
cases:
- name: "Sequential.0.norm"
  captured:
    calls: 2
    modules:
    - "Sequential.0.norm"
    - "Sequential.1.norm"
  dtypes: [bf16]
  inputs:
    x: {shape: [1, 4, 8], file: captured-tensors/980e7d48df161b2a.npy}
    weight: {shape: [8], dtype: fp32, values: [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]}
    bias: {shape: [8], dtype: fp32, values: [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]}
  attrs: {eps: 1.0e-05}
  cotangent: {file: captured-tensors/a5d7c8091bd31cfa.npy}
  gradients: [x, weight, bias]
