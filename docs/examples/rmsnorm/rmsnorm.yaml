op: fused_rmsnorm
reference: reference.py:rmsnorm
dtypes: [fp16, bf16]
places: [cpu, cuda]
cases:
  - name: ordinary
    inputs:
      x: {shape: [16, 512]}
      weight: &weight {shape: [512], normal: [1, 0.1]}
  # A few large activations, as trained transformers have them.
  - name: outliers
    inputs:
      x: {shape: [16, 512], special: [300, -400]}
      weight: *weight
