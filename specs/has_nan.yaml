op: has_nan
dtypes: [fp16, bf16]
places: [cpu, cuda]
tolerance:
  forward: exact
cases:
  - {name: clean, inputs: {x: {shape: [11, 17], uniform: [0.1, 1]}}}
  - {name: one_nan, inputs: {x: {shape: [11, 17], uniform: [0.1, 1], special: [nan]}}}
  - {name: one_inf, inputs: {x: {shape: [11, 17], uniform: [0.1, 1], special: [inf]}}}
  - {name: minus_inf, inputs: {x: {shape: [8, 17, 5, 6, 7], special: [-inf]}}}
  - {name: every_pattern, inputs: {x: {exhaustive: true}}}

  # A kernel that tests the sum is fooled by these: it overflows, or inf - inf is NaN.
  - {name: big_sum, inputs: {x: {shape: [70000], constant: 60000}}}
  - {name: huge_sum, inputs: {x: {shape: [33], constant: 3e38}}, dtypes: [bf16, fp32]}
  - {name: both_infs, inputs: {x: {shape: [33], special: [inf, -inf]}}}
  - {name: nan_and_inf, inputs: {x: {shape: [33], special: [nan, inf]}}}

  # One special value at either end of a long tensor.
  - {name: first, inputs: {x: {shape: [70001], special: [nan], special_at: [0]}}}
  - {name: last, inputs: {x: {shape: [70001], special: [nan], special_at: [-1]}}}

  - {name: strided, inputs: {x: {shape: [9, 33], layout: strided}}}
  - {name: scalar, inputs: {x: {shape: [], constant: nan}}}
  - {name: empty, inputs: {x: {shape: [0, 3]}}}
