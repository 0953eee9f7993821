op: linspace
dtypes: [fp16, bf16]
places: [cpu, cuda]
tolerance:
  forward: auto
cases:
  # Small whole numbers, which every format holds.
  - {name: rising, attrs: {start: 0, stop: 10, num: 11}}
  - {name: falling, attrs: {start: 10, stop: 0, num: 11}}
  - {name: single, attrs: {start: 10, stop: 0, num: 1}}

  # Ends and steps that no 16-bit format holds.
  - {name: fractions, attrs: {start: 0.1, stop: 0.7}, sweep: {num: [2, 33, 257]}}
  - {name: through_zero, attrs: {start: -1, stop: 1, num: 1001}}
  - {name: offset, attrs: {start: 1000, stop: 1010, num: 101}}

  # The count or the span passes 65,504, and every element fits.
  - {name: count, attrs: {start: 0, stop: 1, num: 70000}}
  - {name: span, attrs: {start: -40000, stop: 40000, num: 5}}

  - {name: flat, attrs: {start: 3, stop: 3, num: 7}}
  - {name: empty, attrs: {start: 0, stop: 1, num: 0}}
