op: attention
dtypes: [bf16]
places: [cpu]
cases:
  - name: keys1024
    inputs: {q: {shape: [1, 2, 64, 64]}, k: &keys {shape: [1, 2, 1024, 64]}, v: *keys}
