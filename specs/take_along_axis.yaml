op: take_along_axis
tolerance: {forward: exact, grad: auto}
cases:
  - sets: [movement]
    inputs: {index: {shape: [batch, 7], integers: [0, length]}}
  - {name: rank1, sets: [repeats], inputs: {x: {shape: [2]}, index: {shape: [length]}}}
  - {name: rank2, sets: [repeats], inputs: {x: {shape: [batch, 2]}}}
  - name: axis0
    sets: [repeats]
    inputs: {x: {shape: [2, batch]}, index: {shape: [length, batch]}}
    attrs: {axis: 0}
