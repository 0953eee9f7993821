op: pad
tolerance: {forward: auto, grad: auto}
cases:
  - {sets: [movement], attrs: {before: 2, after: 5, value: 0.1}}
  - {name: mode, sets: [ordinary], attrs: {before: 2, after: 5}, sweep: {mode: [reflect, edge]}}
  # The edge's gradient sums over its copies.
  - name: long_edge
    inputs: {x: {shape: [2, 3]}}
    attrs: {before: 4099, after: 0, mode: edge}
    cotangent: {constant: 1}
