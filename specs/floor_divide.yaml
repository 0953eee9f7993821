op: floor_divide
tolerance: {forward: auto}
cases:
  - sets: [binary]   # `ampcheck list --sets` says what is in a set
  - {name: broadcast, sets: [ordinary], inputs: {y: {shape: [length]}}}
  - {name: right, sets: [ordinary], inputs: {y: {scalar: 0.3}}}
  - {name: left, sets: [ordinary], inputs: {x: {scalar: 0.3}}}
