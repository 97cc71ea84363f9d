# A projected BLSTM for the Free Spoken Digit Dataset: one spoken digit per 8 kHz recording.
features:
  kind: fbank
  sample_rate: 8000
  mel_bins: 32
tokens: words
model:
  stack_frames: 3
  layers: 2
  hidden_features: 128
  projection: 64
  bidirectional: true
  peepholes: true
  cell_clip: 50
  dropout: 0.1
augment:
  stretch: 0.2
  trim_frames: 5
  gain_db: 4.5
  masks: 2
training:
  epochs: 60
  batch_size: 32
  learning_rate: 0.003
