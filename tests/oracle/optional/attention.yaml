op: attention
cases:
  - name: grouped
    inputs: {q: {shape: [1, 6, 5, 16]}, k: &keys {shape: [1, 2, 19, 16]}, v: *keys}
    attrs: {grouped: true}
