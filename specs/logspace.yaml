op: logspace
tolerance: {forward: auto}
cases:
  - {name: decades, attrs: {start: -3, stop: 4, num: 8}}
  - {name: fractions, attrs: {start: -3.3, stop: 4.1}, sweep: {num: [1, 33, 1001]}}
  - {name: octaves, attrs: {start: -10, stop: 15, num: 101, base: 2}}
  - {name: count, attrs: {start: 0, stop: 1, num: 70000}}
