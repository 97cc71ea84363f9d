"""nnkit's speed beside its peers. `python -m benchmarks --help` has the options."""
