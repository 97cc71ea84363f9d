"""Cross-entropy training on pdf alignments. `nnkit.training.hybrid` has its public names."""
