op: tile
tolerance: {forward: exact, grad: auto}
cases:
  - {sets: [movement], attrs: {repetitions: [2, 3]}}
  # The gradient sums over the copies.
  - name: many
    inputs: {x: {shape: [2, 3]}}
    sweep: {repetitions: [[4099, 1], [1, 4099]]}
    cotangent: {uniform: [0, 1]}
