op: cross_entropy
cases:
  - name: ignored
    inputs: {x: {shape: [16, 67]}, target: {shape: [16], values: [3, -100, 66, 0, -100]}}
    attrs: {ignore_index: -100}
    sweep: {reduction: [mean, sum, none]}
  - name: ignored_class
    inputs: {x: {shape: [16, 4]}, target: {shape: [16], integers: [0, 4]}}
    attrs: {ignore_index: 0}
