# Adapts every layer of an existing model, gently, to new data with the model's own pdfs.
# Pass the model, Kaldi's or nnkit's, to `nnkit train` as --init.
task: hybrid
data:
  hold_out: 0.05
training:
  epochs: 3
  learning_rate: 0.0005
  final_learning_rate: 0.0001
