op: cast
tolerance: {forward: auto, grad: auto}
cases:
  - name: narrowing
    sets: [ordinary, tails, every_pattern, layouts]
    inputs: {x: {shape: [batch, length], dtype: fp32}}
  # Midpoints of fp16 and of bf16 go to the even neighbour. The last is fp16's overflow boundary.
  - name: midpoints
    inputs: {x: {values: [2049, 2051, 257, 259, 2049.001, 257.001, 65519, 65520], dtype: fp32}}
  - {name: widening, inputs: {x: {exhaustive: true}}, out_dtype: fp32}
  - {name: from_fp16, inputs: {x: {exhaustive: true, dtype: fp16}}, dtypes: [bf16]}
  - {name: from_bf16, inputs: {x: {exhaustive: true, dtype: bf16}}, dtypes: [fp16]}
  # From every 16-bit number to each narrower format.
  - name: to
    inputs: {x: {exhaustive: true}}
    sweep: {to: [e4m3, e5m2, e4m3fnuz, e5m2fnuz], saturate: [false, true]}
    gradients: []
  - {name: to_other, inputs: {x: {exhaustive: true}}, sweep: {to: [e2m1, e8m0]}, gradients: []}
  # A cast that goes by way of 16 bits rounds these twice.
  - name: to_from_fp32
    inputs: {x: {values: [1.0625, 1.06251, 1.18749, 1.1875, 1.125, 1.12501, 1.37499, 1.375], dtype: fp32}}
    sweep: {to: [e4m3, e5m2]}
    gradients: []
  - {name: to_ten_bits, inputs: {x: {exhaustive: true, dtype: fp32}}, attrs: {to: tf32}, dtypes: [bf16, fp32], gradients: []}
