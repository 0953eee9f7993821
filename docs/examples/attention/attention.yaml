op: attention
dtypes: [fp16]
places: [cpu]
cases:
  - name: keys1024
    inputs:
      q: {shape: [1, 4, 128, 64]}
      k: {shape: [1, 4, 1024, 64]}
      v: {shape: [1, 4, 1024, 64]}
