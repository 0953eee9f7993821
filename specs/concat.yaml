op: concat
tolerance: {forward: exact, grad: exact}
cases:
  - sets: [movement, every_pattern]
  - {name: last_axis, sets: [movement], attrs: {axis: -1}}
