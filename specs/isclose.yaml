op: isclose
tolerance: {forward: exact}
cases:
  - sets: [binary]   # `ampcheck list --sets` says what is in a set
  - {name: loosely, sets: [pairs], attrs: {rtol: 0.01, atol: 0.001}}
