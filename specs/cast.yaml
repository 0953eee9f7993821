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
