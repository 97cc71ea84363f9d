"""Plots of the statistics that self-repair, gradient clipping and natural gradient keep."""

from typing import TYPE_CHECKING

import numpy as np
from flax import nnx

from nnkit._core.modules import modules_of_type
from nnkit.layers.preconditioners import Preconditioner
from nnkit.layers.rules import ClipCounter, SelfRepair
from nnkit.plots.figures import add_legend, figure_and_axes, matching, name_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def self_repair(model: nnx.Module, pattern: str = "*", *, axes: "Axes | None" = None) -> "Figure":
    """Plots the mean derivative of each activation's units, beside its self-repair thresholds.

    Each activation is a line through its units, sorted by mean derivative (Kaldi's `deriv-avg`).
    Dotted lines mark the lower threshold and, for a ReLU, the upper one. Softmaxes are left out, as
    are activations that have seen no frames.

    Args:
        model: A module that has trained with `nnkit.value_and_grad` and `nnkit.apply_stats`.
        pattern: Chooses activations by their dotted paths in the model; `*` stands for any text.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If no activation with statistics matches `pattern`.
    """
    seen = {
        path.removesuffix(".repair"): rule
        for path, rule in modules_of_type(model, SelfRepair).items()
        if "softmax" not in rule.options.kind and np.any(rule.summary()["frames"])
    }
    rules = matching(seen, pattern, "activation with statistics from nnkit.value_and_grad")
    figure, axes = figure_and_axes(axes)
    lines = {}
    for name, rule in rules.items():
        slopes = np.sort(rule.summary()["mean_slope"], axis=None)
        (lines[name],) = axes.plot(np.linspace(0, 100, len(slopes)), slopes, marker=".")
        options = rule.options
        for threshold in (options.lower, options.upper)[: 2 if options.kind == "relu" else 1]:
            axes.axhline(threshold, color=lines[name].get_color(), linestyle=":", linewidth=1)
    axes.set(xlabel="percentile of units", ylabel="mean slope")
    add_legend(axes, lines)
    return figure


def clipping(model: nnx.Module, pattern: str = "*", *, axes: "Axes | None" = None) -> "Figure":
    """Plots the percentage of frames whose gradient each `ClipGradient` layer has clipped.

    A mark on each bar's row shows where self-repair starts. Only layers with `by_norm=True` count
    what they clip, so the others are left out.

    Args:
        model: A module that has trained with `nnkit.value_and_grad` and `nnkit.apply_stats`.
        pattern: Chooses layers by their dotted paths in the model; `*` stands for any text.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If no such layer matches `pattern`.
    """
    counting = {
        path.removesuffix(".counter"): rule
        for path, rule in modules_of_type(model, ClipCounter).items()
        if rule.options.by_norm
    }
    rules = matching(counting, pattern, "ClipGradient with by_norm=True")
    figure, axes = figure_and_axes(axes, len(rules))
    shares = [100 * float(rule.summary()["clipped_proportion"].mean()) for rule in rules.values()]
    thresholds = [100 * rule.options.repair_threshold for rule in rules.values()]
    axes.bar_label(axes.barh(range(len(rules)), shares, height=0.6), fmt="%.1f", padding=4)
    axes.plot(thresholds, range(len(rules)), "|", color="black", markersize=14)
    name_rows(axes, [*rules])
    axes.margins(x=0.12)
    axes.set_xlabel("frames clipped, %; repair starts at the mark")
    return figure


def natural_gradient(
    model: nnx.Module, pattern: str = "*", *, axes: "Axes | None" = None
) -> "Figure":
    """Plots the eigenvalues of each of natural gradient's estimates of the Fisher matrix.

    Each estimate is a line through the variances of its leading directions, largest first, divided
    by the variance of all other directions. An update shrinks most along the largest.

    Args:
        model: A module that has trained with `nnkit.value_and_grad` and `nnkit.apply_stats`.
        pattern: Chooses estimates by their dotted paths in the model, such as
            `"affine.preconditioner.inputs"`; `*` stands for any text.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If no estimate matches `pattern`.
    """
    rules = matching(modules_of_type(model, Preconditioner), pattern, "natural-gradient estimate")
    figure, axes = figure_and_axes(axes)
    lines = {}
    for name, rule in rules.items():
        fisher = rule.state.get_value()
        floor = np.asarray(fisher.floor)[..., None]
        ratios = np.sort((np.asarray(fisher.variances) + floor) / floor, axis=None)[::-1]
        (lines[name],) = axes.semilogy(np.arange(len(ratios)) + 1, ratios, marker=".")
    axes.set(xlabel="direction", ylabel="variance, over that of the rest")
    axes.locator_params(axis="x", integer=True)
    add_legend(axes, lines)
    return figure
