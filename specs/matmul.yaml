op: matmul
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction, long_batch]
    inputs: {x: {shape: [batch, length]}, y: {shape: [length, 3]}}
  - name: batched
    sets: [ordinary, long_rows, layouts]
    inputs: {x: {shape: [2, batch, length]}, y: {shape: [2, length, 5]}}
  - {name: broadcast, inputs: {x: {shape: [300, 2, 9]}, y: {shape: [9, 5]}}}
  - {name: vector, sets: [ordinary, long_rows], inputs: {y: {shape: [length]}}}
  - {name: tiles, inputs: {x: {shape: [65, 129]}, y: {shape: [129, 67], layout: transposed}}}
  - {name: ones, inputs: {x: {shape: [2, 2], constant: 1}, y: {shape: [2, 2], constant: 1}}}
