op: isfinite
dtypes: [fp16, bf16]
places: [cpu, cuda]
tolerance:
  forward: exact
cases:
  - {name: planted, inputs: {x: {shape: [11, 17], uniform: [0.1, 1], special: [inf, -inf, nan]}}}
  - {name: rank5, inputs: {x: {shape: [8, 17, 5, 6, 7], special: [inf, -inf, nan]}}}
  # Signalling and negative NaNs, the largest values and the subnormals are all among these.
  - {name: every_pattern, inputs: {x: {exhaustive: true}}}
  # Vector code and its scalar tail are two kernels.
  - {name: tail, inputs: {x: {shape: [35], special: [inf, -inf, nan], special_at: [-3, -2, -1]}}}
  - {name: strided, inputs: {x: {shape: [9, 33], special: [inf, nan], layout: strided}}}
  - {name: scalar_nan, inputs: {x: {shape: [], constant: nan}}}
  - {name: scalar_inf, inputs: {x: {shape: [], constant: inf}}}
  - {name: empty, inputs: {x: {shape: [0, 3]}}}
