# A TDNN-LSTM on streams, with nnet3's update. See docs/hybrid.md.
task: hybrid
# The settings were chosen with `data: {hold_out: 0.05}`.
model:
  definition: tdnn_lstm.config
  normalise: true
training:
  epochs: 10
  batch_size: 16
  chunk_frames: 48
  learning_rate: 0.006
  final_learning_rate: 0.0003
  dropout: 0,0@0.2,0.15@0.5,0
