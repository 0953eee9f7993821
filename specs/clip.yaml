op: clip
tolerance: {forward: auto, grad: auto}
cases:
  - {sets: [unary], attrs: {min: -0.5, max: 2}}
  # No 16-bit format holds these limits.
  - {name: low, sets: [every_pattern], attrs: {min: 0.1}}
  - {name: high, sets: [ordinary, special_values], attrs: {max: 0.3}}
