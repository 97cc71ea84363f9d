"""The tuned loop for one direction: blocks of frames, with weight gradients outside the steps.

Autodiff through a scan adds a weight-sized update at every step. Here a step yields only the
gates' derivatives, and each weight's gradient is one product per block. The elementwise
derivatives still come from `jax.vjp` of the cell, so its equations are not written twice.
"""

from nnkit.functional.lstm.tuned.run import run_tuned

__all__ = ["run_tuned"]
