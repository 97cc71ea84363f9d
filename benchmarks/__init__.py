"""Timings of nnkit beside its peers. Run them from the repository's root, on an idle machine."""
