op: nanmean
tolerance: {forward: auto, grad: auto}
cases:
  - {sets: [reduction], attrs: {axis: -1}}
  # Libraries have other kernels for an axis that is not the last.
  - name: axis0
    sets: [ordinary, long_rows, special_values]
    inputs: {x: {shape: [length, batch]}}
    attrs: {axis: 0}
  - name: axes
    inputs: &rank4 {x: {shape: [3, 5, 3, 7]}}
    sweep: &axes {axis: [0, [1, 3], null]}
  - {name: keep, inputs: *rank4, sweep: *axes, attrs: {keepdims: true}}
  - {name: many_nans, inputs: {x: {shape: [3, 4099], values: [1, nan, 0.5]}}, attrs: {axis: -1}}
  - {name: only_nans, inputs: {x: {values: [[nan, nan], [1, nan]]}}, attrs: {axis: -1}}
