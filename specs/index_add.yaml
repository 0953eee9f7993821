op: index_add
tolerance: {forward: auto, grad: exact}
cases:
  - sets: [movement]
    inputs: {index: {shape: [7], integers: [0, batch]}, source: {shape: [7, length]}}
  - name: rank1
    sets: [repeats]
    inputs: {x: {shape: [2]}, index: {shape: [length]}, source: {shape: [length]}}
  - name: rank2
    sets: [repeats]
    inputs: {x: {shape: [2, batch]}, index: {shape: [length]}, source: {shape: [length, batch]}}
  - name: last_axis
    sets: [repeats]
    inputs: {x: {shape: [batch, 2]}, index: {shape: [length]}}
    attrs: {axis: -1}
