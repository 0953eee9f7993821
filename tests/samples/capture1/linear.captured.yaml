# Written by `ampcheck capture`, and yours to edit. A case stands for `calls` calls that are alike.
# The tensors named under `statistics` are drawn at random: they are not the model's data.
format: 1
op: linear
dtypes: [bf16]
places: [cpu]
cases:
- name: "Sequential.0.qkv"
  captured:
    calls: 1
    modules:
    - "Sequential.0.qkv"
    statistics: [weight]
  dtypes: [bf16]
  inputs:
    x: {shape: [1, 4, 8], file: captured-tensors/831f60e13eeb7d84.npy}
    weight: {shape: [24, 8], quantiles: [-0.33984, -0.33008, -0.30664, -0.28906, -0.27148, -0.24512, -0.22266,
        -0.20801, -0.17578, -0.16016, -0.14453, -0.12354, -0.084961, -0.071777, -0.056885, -0.030518,
        -0.007019, 0.013123, 0.037354, 0.065918, 0.082031, 0.125, 0.13574, 0.1582, 0.17871, 0.20703, 0.22363,
        0.24121, 0.26367, 0.29297, 0.31445, 0.33594], special: [-0.35352, 0.35156]}
  cotangent: {file: captured-tensors/d8aeef570c9a3817.npy}
  gradients: [weight]
- name: "Sequential.1.qkv"
  captured:
    calls: 1
    modules:
    - "Sequential.1.qkv"
    statistics: [weight]
  dtypes: [bf16]
  inputs:
    x: {shape: [1, 4, 8], file: captured-tensors/878badc687988519.npy}
    weight: {shape: [24, 8], quantiles: [-0.3418, -0.29297, -0.27734, -0.25195, -0.24316, -0.22949, -0.21094,
        -0.19824, -0.17285, -0.14941, -0.12012, -0.10352, -0.080566, -0.054443, -0.0077209, 0.0038605,
        0.02771, 0.044678, 0.062988, 0.096191, 0.11182, 0.12793, 0.14453, 0.15918, 0.1875, 0.21582, 0.24512,
        0.27148, 0.2832, 0.29102, 0.31445, 0.34961], special: [-0.34961, 0.35352]}
  cotangent: {file: captured-tensors/a7812f1bfe688f35.npy}
  gradients: [x, weight]
