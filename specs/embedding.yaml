op: embedding
tolerance: {forward: exact, grad: auto}
cases:
  - sets: [movement]
    inputs: {weight: {shape: [batch, length]}, index: {shape: [3, 7], integers: [0, batch]}}
  - {name: rank1, sets: [repeats], inputs: {weight: {shape: [2, batch]}, index: {shape: [length]}}}
  - {name: rank2, sets: [repeats], inputs: {weight: {shape: [2, 1]}, index: {shape: [2, length]}}}
