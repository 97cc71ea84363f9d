# Minimum-risk training for a model of digits_rnnt.yaml. Pass that to `nnkit train` as --init.
task: transducer
mbr:
  beam: 4
  rnnt_weight: 0.01
augment:
  stretch: 0.2
  gain_db: 4.5
  masks: 2
  mask_frames: 0.04
training:
  epochs: 4
  batch_size: 32
  learning_rate: 0.0002
