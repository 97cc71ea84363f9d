# A BLSTM on whole utterances, with nnet1's update. See docs/hybrid.md.
task: hybrid
data:
  hold_out: 0.05
model:
  definition: blstm.proto
  normalise: true
training:
  epochs: 10
  batch_size: 10
  optimiser: nnet1
  momentum: 0.9
  learning_rate: [4e-4, 4e-4, 4e-4, 4e-4, 4e-4, 3e-4, 2e-4, 1e-4, 5e-5, 2e-5]
  max_change: 0.4
