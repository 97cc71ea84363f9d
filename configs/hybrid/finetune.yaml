# Gives an existing model a new output layer, and trains only that. For the pdfs of another tree,
# set model.transition_model. Pass the model, Kaldi's or nnkit's, to `nnkit train` as --init.
task: hybrid
data:
  hold_out: 0.05
model:
  replace_output: true
  freeze_hidden: true
training:
  epochs: 3
  learning_rate: 0.003
  final_learning_rate: 0.0005
