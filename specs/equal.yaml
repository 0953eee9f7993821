op: equal
tolerance: {forward: exact}
cases:
  - sets: [binary]   # `ampcheck list --sets` says what is in a set
  - {name: broadcast, sets: [ordinary], inputs: {y: {shape: [length]}}}
  - {name: right, inputs: {x: {exhaustive: true}, y: {scalar: 0.1}}}
  - {name: left, inputs: {x: {scalar: 2}, y: {exhaustive: true}}}
