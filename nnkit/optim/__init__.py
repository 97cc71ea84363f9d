"""Optax transforms. They chain with any other, and import nothing else of nnkit."""

from nnkit.optim.momentum import clipped_momentum

__all__ = ["clipped_momentum"]
