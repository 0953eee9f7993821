op: flip
tolerance: {forward: exact, grad: exact}
cases:
  - sets: [movement, every_pattern]
  - {name: axes, inputs: {x: {shape: [3, 4, 5]}}, sweep: {axis: [0, -1, [0, 2]]}}
