op: dot
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction]
    inputs: {x: {shape: [length]}, y: {shape: [length]}}
