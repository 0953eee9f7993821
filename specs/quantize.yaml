op: quantize
tolerance: {forward: auto, grad: auto}
# Rows of other sizes, so that no two blocks have the same scale.
x-data: &data {shape: [12, 256], scaled: {axis: 0, step: 3, by: 37}}
x-hard:
  - &zeros {shape: [4, 256], scaled: {axis: 0, start: 1, step: 2, by: 0}}
  - &outlier {shape: [4, 256], special: [3000, -60], special_at: [130, last]}
  - &nan {shape: [4, 256], special: [nan, nan], special_at: [first, 700]}
  - &inf {shape: [4, 256], special: [inf, -inf], special_at: [first, 700]}
  - &ragged {shape: [5, 300], scaled: {start: 256, by: 0.02}}
  - &patterns {shape: [512, 128], exhaustive: true}
  - &subnormal {shape: [4, 256], normal: [0, 1e-37]}
cases:
  - {name: tensor, inputs: {x: *data}, sweep: {to: [e4m3, e5m2, e4m3fnuz]}}
  - {name: tensor.zeros, inputs: {x: {shape: [4, 256], constant: 0}}, attrs: {to: e4m3}}
  - {name: tensor.nan, inputs: {x: *nan}, attrs: {to: e4m3}}

  - {name: rows, inputs: {x: *data}, attrs: &rows {to: e4m3, block: row}}
  - {name: rows.zeros, inputs: {x: *zeros}, attrs: *rows}
  - {name: rows.outlier, inputs: {x: *outlier}, attrs: *rows}
  - {name: rows.long, inputs: {x: {shape: [3, 4099], special: [9], special_at: [last]}}, attrs: *rows}
  - {name: rows.sliced, inputs: {x: {shape: [2, 5, 67], layout: sliced}}, attrs: *rows}

  - {name: blocks, inputs: {x: *data}, attrs: &blocks {to: e4m3, block: 128}}
  - {name: blocks.zeros, inputs: {x: *zeros}, attrs: *blocks}
  - {name: blocks.outlier, inputs: {x: *outlier}, attrs: *blocks}
  - {name: blocks.nan, inputs: {x: *nan}, attrs: *blocks}
  - {name: blocks.inf, inputs: {x: *inf}, attrs: *blocks}
  - {name: blocks.ragged, inputs: {x: *ragged}, attrs: *blocks}
  - {name: blocks.patterns, inputs: {x: *patterns}, attrs: *blocks, dtypes: [fp16]}
  - {name: blocks.subnormal, inputs: {x: *subnormal}, attrs: *blocks, dtypes: [bf16, fp32]}
  - {name: tiles, inputs: {x: {shape: [130, 384], scaled: {axis: 0, start: 128, by: 9}}}, attrs: {to: e4m3, block: [128, 128]}}

  - name: mx
    inputs: {x: *data}
    attrs: {block: 32}
    sweep: {to: [e4m3, e2m1], scale: [floor, ceil, rceil, even]}
  - {name: mx.zeros, inputs: {x: *zeros}, attrs: &mx {to: e4m3, block: 32, scale: floor}}
  - {name: mx.outlier, inputs: {x: *outlier}, attrs: *mx}
  - {name: mx.ragged, inputs: {x: *ragged}, attrs: *mx}
  - {name: mx.subnormal, inputs: {x: *subnormal}, attrs: *mx, dtypes: [bf16, fp32]}
  - {name: mx.nan, inputs: {x: *nan}, attrs: {block: 32, scale: floor}, sweep: {to: [e4m3, e2m1]}}
  - {name: mx.inf, inputs: {x: *inf}, attrs: {block: 32, scale: floor}, sweep: {to: [e4m3, e2m1]}}
  # Each block's largest value is at, or just beside, a point where some rule changes the scale.
  - name: mx.edges
    inputs: {x: {shape: [9, 32], uniform: [-1, 1], special: [1, 1.0078125, 1.5, 1.5078125, 1.7421875, 1.75, 1.7578125, 1.9296875, 1.9375], special_at: [0, 32, 64, 96, 128, 160, 192, 224, 256]}}
    attrs: {block: 32}
    sweep: {to: [e4m3, e2m1], scale: [floor, ceil, rceil, even]}

  - {name: nvfp4, inputs: {x: *data}, attrs: &nvfp4 {to: e2m1, block: 16, scale: nvfp4}}
  - {name: nvfp4.zeros, inputs: {x: *zeros}, attrs: *nvfp4}
  - {name: nvfp4.all_zeros, inputs: {x: {shape: [4, 256], constant: 0}}, attrs: *nvfp4}
  - {name: nvfp4.outlier, inputs: {x: *outlier}, attrs: *nvfp4}
  - {name: nvfp4.nan, inputs: {x: *nan}, attrs: *nvfp4}
  - {name: nvfp4.ragged, inputs: {x: *ragged}, attrs: *nvfp4}
  # Beside this outlier, the other blocks' scales are subnormal in e4m3.
  - {name: nvfp4.subnormal, inputs: {x: {shape: [4, 256], normal: [0, 0.4], special: [6e4], special_at: [last]}}, attrs: *nvfp4}
