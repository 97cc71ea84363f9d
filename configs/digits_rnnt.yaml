# A transducer for strings of spoken digits, at 8 kHz.
task: transducer
features:
  kind: fbank
  sample_rate: 8000
  mel_bins: 32
tokens: words
model:
  stack_frames: 4
  layers: 2
  hidden_features: 128
  projection: 64
  bidirectional: true
  peepholes: true
  cell_clip: 50
  dropout: 0.1
predictor:
  kind: stateless
  features: 32
  dropout: 0.1
joint:
  features: 96
augment:
  stretch: 0.2
  gain_db: 4.5
  masks: 2
  mask_frames: 0.04
training:
  epochs: 36
  batch_size: 32
  learning_rate: 0.004
  average: 5
