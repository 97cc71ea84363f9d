"""Plots of models and of training. Each function but `save` returns a matplotlib figure.

They need the `plot` extra, and raise `InputError` without it. Given `axes`, a function draws there
instead of in a new figure.
"""

from nnkit.plots.figures import save
from nnkit.plots.rules import clipping, natural_gradient, self_repair
from nnkit.plots.statistics import gates, history, moments, saturation
from nnkit.plots.training_curves import curves
from nnkit.plots.transducers import lattice, nbest

__all__ = [
    "clipping",
    "curves",
    "gates",
    "history",
    "lattice",
    "moments",
    "natural_gradient",
    "nbest",
    "saturation",
    "save",
    "self_repair",
]
