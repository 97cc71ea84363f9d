# A small projected BLSTM for the synthetic corpus that `nnkit synthesise` writes.
features:
  sample_rate: 8000
tokens: words
model:
  stack_frames: 3
  layers: 1
  hidden_features: 96
  projection: 48
  bidirectional: true
  peepholes: true
  cell_clip: 50
training:
  epochs: 15
  batch_size: 16
  learning_rate: 0.01
