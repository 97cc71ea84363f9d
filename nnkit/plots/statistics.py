"""What gates and other values are doing: their spread, their saturation and their history."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike, Float

from nnkit.functional import LSTMStatistics, Moments
from nnkit.graph.inspect.diagnosis import Traced
from nnkit.plots.figures import add_legend, figure_and_axes, matching, name_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def moments(
    table: Mapping[str, Moments], pattern: str = "*", *, axes: "Axes | None" = None
) -> "Figure":
    """A row for each entry that matches: its mean, standard deviation and range.

    Args:
        table: From `nnkit.algebra.summary`, or a field of an LSTM's statistics.
    """
    table = matching(table, pattern, "statistic")
    figure, axes = figure_and_axes(axes, len(table))
    least, most, mean, deviation = np.array([each[:4] for each in table.values()], float).T
    rows = np.arange(len(table))
    axes.hlines(rows, least, most, linewidth=1)
    axes.hlines(rows, mean - deviation, mean + deviation, linewidth=6)
    axes.plot(mean, rows, "|", color="black", markersize=10)
    name_rows(axes, [*table])
    axes.set_xlabel("mean, standard deviation and range")
    axes.grid(axis="x", alpha=0.3)
    return figure


def gates(statistics: LSTMStatistics, *, axes: "Axes | None" = None) -> "Figure":
    """The spread of each gate and tanh of an LSTM, from `lstm.statistics(x)`."""
    if not statistics.activations:
        raise ValueError("statistics has no activations; pass x to lstm.statistics.")
    squashed = {
        name: each
        for name, each in statistics.activations.items()
        if name.endswith(("_gate", "candidate", "cell_tanh"))
    }
    figure, axes = figure_and_axes(axes, len(squashed))
    moments(squashed, axes=axes)
    axes.set_xlim(-1.05, 1.05)
    return figure


def saturation(
    values: Mapping[str, Traced | Float[ArrayLike, "*frames units"]],
    *,
    low: float = 0.1,
    high: float = 0.9,
    axes: "Axes | None" = None,
) -> "Figure":
    """A point for each unit: the shares of frames on which it is below `low`, and above `high`.

    A unit near the diagonal is always saturated, and one at either end of it is stuck.

    Args:
        values: By name, from `Network.trace`, or as arrays without padding.
    """
    figure, axes = figure_and_axes(axes)
    points = {}
    for name, each in matching(values, "*", "value to plot").items():
        traced = isinstance(each, Traced)
        frames = np.asarray(each.values)[np.asarray(each.valid)] if traced else np.asarray(each)
        if frames.ndim < 2 or not frames.size:
            raise ValueError(f"{name!r} has shape {frames.shape}, expected frames of units.")
        frames = frames.reshape(-1, frames.shape[-1])
        shares = (frames < low).mean(axis=0), (frames > high).mean(axis=0)
        points[name] = axes.scatter(*shares, s=18, alpha=0.7)
    axes.plot([0, 1], [1, 0], color="grey", linewidth=1)
    axes.set(xlabel=f"share of frames below {low:g}", ylabel=f"share of frames above {high:g}")
    add_legend(axes, points)
    return figure


def history(
    summaries: Sequence[Mapping[str, Moments]],
    pattern: str,
    *,
    steps: Sequence[int] | None = None,
    axes: "Axes | None" = None,
) -> "Figure":
    """The mean and range of each entry that matches, as training goes on.

    Args:
        summaries: Tables as for `moments`, taken one after another.
        steps: When each was taken; by default 0, 1, 2...
    """
    steps = range(len(summaries)) if steps is None else steps
    if len(steps) != len(summaries):
        raise ValueError(f"There are {len(steps)} steps for {len(summaries)} summaries.")
    names = matching(summaries[0] if summaries else {}, pattern, "statistic")
    figure, axes = figure_and_axes(axes)
    lines = {}
    for name in names:
        least, most, mean = np.array([each[name][:3] for each in summaries], float).T
        (lines[name],) = axes.plot(steps, mean)
        axes.fill_between(steps, least, most, color=lines[name].get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="step", ylabel="mean and range")
    add_legend(axes, lines)
    return figure
