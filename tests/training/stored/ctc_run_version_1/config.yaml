features: {kind: table, table_dimension: 3}
tokens: words
model: {hidden_features: 3, layers: 2, projection: 2, peepholes: true}
training:
  {epochs: 4, batch_size: 2, learning_rate: 0.05, checkpoint_minutes: 0, accumulate: 2, average: 2, revert: 0.5}
