"""One LSTM, as pure functions. `nnkit.functional` exports the public names."""
