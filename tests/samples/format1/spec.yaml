# Spec format 1. Users have stored files like this one: never edit it.
format: 1
op: mean
dtypes: [fp16, bf16]
places: [cpu, "cuda:0"]
tolerance:
  forward: auto
  grad: auto
  bf16: {grad: {ulp: 2}}
x-rank4: &rank4 {shape: [2, 3, 4, 5], normal: [0, 1]}
cases:
  - name: long_axis
    inputs:
      x: {shape: [16, 4096], uniform: [0, 1]}
    attrs: {axis: -1}
  - name: axes
    inputs:
      x: {<<: *rank4, layout: transposed}
    sweep: {axis: [0, [-2, -1], null], keepdims: [false, true]}
    cotangent: {constant: 1}
  - name: own_tolerance
    inputs: {x: {shape: [8], constant: 3, layout: offset}}
    tolerance: {forward: {atol: 1e-3, rtol: 1e-2}, grad: exact}
    dtypes: [bf16]
    out_dtype: fp32
  - {name: repeating, inputs: {x: {shape: [2, 3], values: [1, -1], special: [inf], special_at: [-1]}}}
  - {name: nested, inputs: {x: {values: [[1, 2], [3, 4]], layout: strided}}}
  - {name: from_file, inputs: {x: {file: x.npy}}}
  - {name: wide, inputs: {x: {shape: [99], integers: [0, 3], dtype: fp32}}}
  - {name: patterns, inputs: {x: {exhaustive: true}}}
  - {name: planted, inputs: {x: {<<: *rank4, special: [nan, inf, -inf], layout: channels_last}}}
