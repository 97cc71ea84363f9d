"""Plots of a run's losses, scores and speed against its steps."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnkit._core.errors import InputError
from nnkit._core.sizes import ceil_div
from nnkit.plots.figures import WIDTH, new_figure
from nnkit.plots.metrics import Metrics, MetricsLog

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_COLUMNS = 3
MAX_MARKED_POINTS = 60


class _Panel(NamedTuple):
    title: str
    # By each line's label. "steps" reads the records of steps, and any other those of epochs.
    keys: dict[str, str]
    factor: float = 1
    # Applies only if the values are positive and span a wide range.
    logarithmic: bool = False


_PANELS = [
    _Panel(
        "loss", {"steps": "loss", "training": "loss", "validation": "valid_loss"}, logarithmic=True
    ),
    _Panel("validation word error, %", {"validation": "valid_wer"}, 100),
    _Panel("accuracy, %", {"training": "accuracy", "validation": "valid_accuracy"}, 100),
    _Panel("validation risk, %", {"validation": "valid_risk"}, 100),
    _Panel("learning rate", {"steps": "learning_rate", "epochs": "learning_rate"}),
    _Panel("gradient norm", {"steps": "gradient_norm"}, logarithmic=True),
    _Panel("frames per second", {"steps": "frames_per_second", "epochs": "frames_per_second"}),
]


def curves(metrics: Metrics) -> "Figure":
    """Plots a run's training curves, with a panel for each quantity that it has recorded.

    Vertical lines mark the best model, and the epochs after which training reverted to it.

    Args:
        metrics: A run's `metrics.jsonl`, which may still be growing, its folder, or its lines as
            dicts. Each has a `kind`, `"step"` or `"epoch"`, a `step`, and quantities such as
            `loss`; the manual's page on plots lists them.

    Returns:
        A new figure.

    Raises:
        InputError: If the metrics cannot be read, or have nothing to plot yet.

    Example:
        >>> from nnkit import plots
        >>> metrics = [{"kind": "step", "step": step, "loss": 1 / step} for step in range(1, 11)]
        >>> metrics.append({"kind": "epoch", "step": 10, "valid_wer": 0.12})
        >>> [axes.get_title() for axes in plots.curves(metrics).axes]
        ['loss', 'validation word error, %']
    """
    log = MetricsLog(metrics)
    panels = [(panel, lines) for panel in _PANELS if (lines := _lines(panel, log))]
    if not panels:
        raise InputError(f"{log.name}: has no metrics to plot yet.")
    rows = ceil_div(len(panels), MAX_COLUMNS)
    columns = ceil_div(len(panels), rows)
    figure = new_figure(max(WIDTH, 3.6 * columns), 2.7 * rows)
    for index, (panel, lines) in enumerate(panels):
        first = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first)
        _draw(axes, panel, lines)
        _mark_epochs(axes, log, labelled=not index)
        if len(axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(fontsize="small", loc="best" if index else "upper right")
    return figure


def _lines(panel: _Panel, log: MetricsLog) -> dict[str, dict[float, float]]:
    return {
        label: series
        for label, key in panel.keys.items()
        if (series := log.series("step" if label == "steps" else "epoch", key))
    }


def _draw(axes: "Axes", panel: _Panel, lines: dict[str, dict[float, float]]) -> None:
    drawn = []
    for label, series in lines.items():
        drawn.append(panel.factor * np.array([*series.values()]))
        marker = "." if len(series) <= MAX_MARKED_POINTS else None
        colour = "C1" if label == "validation" else "C0"
        alpha = 0.35 if label == "steps" and len(lines) > 1 else 1
        axes.plot([*series], drawn[-1], label=label, marker=marker, color=colour, alpha=alpha)
    values = np.concatenate(drawn)
    if panel.logarithmic and 0 < 20 * np.nanmin(values) < np.nanmax(values):
        axes.set_yscale("log")
    axes.set(title=panel.title, xlabel="step")
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.grid(alpha=0.3)


def _mark_epochs(axes: "Axes", log: MetricsLog, labelled: bool) -> None:
    best, reverted = (
        [step for step, flag in log.series("epoch", key).items() if flag == 1]
        for key in ("best", "reverted")
    )
    for label, steps, colour, style in (
        ("best", best[-1:], "C2", "--"),
        ("went back", reverted, "C3", ":"),
    ):
        for index, step in enumerate(steps):
            shown = label if labelled and not index else None
            axes.axvline(step, color=colour, linestyle=style, linewidth=1, label=shown)
