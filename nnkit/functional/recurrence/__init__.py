"""The tuned loop, which runs the LSTM and every loop of a network.

Autodiff through a scan adds a weight-sized update at every step. Here a step asks the loop for its
matrix products, so that each weight's gradient can be one product per block of frames. All other
derivatives come from `jax.vjp` of the step, so no equation is written twice.
"""

from nnkit.functional.recurrence.plan import Plan, plan_loop
from nnkit.functional.recurrence.run import recur
from nnkit.functional.recurrence.step import Matmul, Recurrence, StepContext

__all__ = ["Matmul", "Plan", "Recurrence", "StepContext", "plan_loop", "recur"]
