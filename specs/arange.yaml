op: arange
tolerance: {forward: auto}
cases:
  - {name: whole, attrs: {stop: 100}}
  - {name: fractions, attrs: {start: 0.1, stop: 2.95, step: 0.1}}
  - {name: falling, attrs: {start: 1, stop: -1, step: -0.0078125}}
  # A running sum stalls, and a count overflows, while every element fits.
  - {name: long, attrs: {stop: 4099}}
  - {name: count, attrs: {stop: 4375, step: 0.0625}}
  - {name: span, attrs: {start: -6e4, stop: 6e4, step: 1e4}}
  - {name: empty, attrs: {stop: 0}}
