op: attention
tolerance: {forward: auto, grad: auto}
cases:
  # The length is that of the keys, which the softmax runs over.
  - sets: [rows]
    inputs:
      q: {shape: [1, 2, 3, 16]}
      k: {shape: [1, 2, length, 16]}
      v: {shape: [1, 2, length, 16]}
  - name: causal
    sets: [ordinary, tails]
    inputs: &square {q: &heads {shape: [2, 2, length, 32]}, k: *heads, v: *heads}
    attrs: {causal: true}
  - {name: scaled, sets: [ordinary], inputs: *square, attrs: {scale: 0.3}}
  # q @ k.T is beyond fp16 until it is scaled.
  - name: big_scores
    inputs:
      q: {shape: [1, 1, 5, 64], normal: [40, 0.1]}
      k: {shape: [1, 1, 9, 64], normal: [40, 0.1]}
      v: {shape: [1, 1, 9, 64], uniform: [1, 2]}
  - name: many_keys
    inputs:
      q: {shape: [1, 1, 1, 2], constant: 0}
      k: &keys {shape: [1, 1, 70000, 2], uniform: [0, 1]}
      v: *keys
  - name: many_queries
    inputs: {q: {shape: [1, 1, 4099, 8]}, k: &few {shape: [1, 1, 3, 8]}, v: *few}
    cotangent: {constant: 1}
  # The causal mask starts at the top left, whichever of q and k is longer.
  - name: few_queries
    inputs: {q: &short {shape: [1, 2, 5, 16]}, k: &long {shape: [1, 2, 19, 16]}, v: *long}
    attrs: {causal: true}
  - {name: few_keys, inputs: {q: *long, k: *short, v: *short}, attrs: {causal: true}}
  # Scores near -40,000 show a mask that is a large number and not -inf.
  - name: low_scores
    inputs:
      q: {shape: [1, 2, 19, 16], constant: 100}
      k: {shape: [1, 2, 19, 16], constant: -100}
      v: *long
    attrs: {causal: true}
