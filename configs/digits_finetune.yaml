# Trains a model of digits.yaml further, after `nnkit factorise`. Pass it to `nnkit train` as --init.
augment:
  stretch: 0.2
  trim_frames: 5
  gain_db: 4.5
  masks: 2
training:
  epochs: 20
  batch_size: 32
  learning_rate: 0.001
