op: matmul
dtypes: [fp16]
places: [cpu]
cases:
  - {name: long, inputs: {x: {shape: [16, 28672]}, y: {shape: [28672, 16]}}}
