op: rms_norm
tolerance: {forward: auto, grad: auto}
cases:
  - sets: [reduction, long_batch]
    inputs:
      weight: {shape: [length], normal: [1, 0.25]}
