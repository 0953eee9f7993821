op: masked_attention
tolerance: {forward: auto, grad: auto}
cases:
  - name: added
    inputs: &heads
      q: {shape: [2, 2, 5, 16]}
      k: {shape: [2, 2, 19, 16]}
      v: {shape: [2, 2, 19, 16]}
      mask: {shape: [2, 2, 5, 19]}
  - name: padding
    inputs: {<<: *heads, mask: {shape: [2, 1, 1, 19], values: [1, 1, 0, 1, 0], dtype: bool}}
    sweep: {scale: [null, 0.3]}
  - name: minus_inf
    inputs: {<<: *heads, mask: {shape: [5, 19], values: [0, -inf, 0]}}
    gradients: [q, k, v]
  - name: long
    inputs:
      q: {shape: [1, 1, 3, 16]}
      k: &keys {shape: [1, 1, 4099, 16]}
      v: *keys
      mask: {shape: [3, 4099], integers: [0, 2], dtype: bool}
  - name: grouped
    inputs: {<<: *heads, q: {shape: [2, 6, 5, 16]}, mask: {shape: [2, 6, 5, 19]}}
    attrs: {grouped: true}
