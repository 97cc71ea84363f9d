"""A run's losses, scores and speed, against its steps."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnkit._core.errors import InputError
from nnkit.plots.figures import WIDTH, new_figure
from nnkit.plots.metrics import Metrics, Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_COLUMNS = 3
MOST_MARKED_POINTS = 60


class _Line(NamedTuple):
    kind: str
    key: str
    label: str
    colour: str


class _Panel(NamedTuple):
    title: str
    lines: list[_Line]
    factor: float = 1
    may_be_logarithmic: bool = False


_PANELS = [
    _Panel(
        "loss",
        [
            _Line("step", "loss", "steps", "C0"),
            _Line("epoch", "loss", "training", "C0"),
            _Line("epoch", "valid_loss", "validation", "C1"),
        ],
        may_be_logarithmic=True,
    ),
    _Panel("validation word error, %", [_Line("epoch", "valid_wer", "validation", "C1")], 100),
    _Panel(
        "accuracy, %",
        [
            _Line("epoch", "accuracy", "training", "C0"),
            _Line("epoch", "valid_accuracy", "validation", "C1"),
        ],
        100,
    ),
    _Panel("validation risk, %", [_Line("epoch", "valid_risk", "validation", "C1")], 100),
    _Panel(
        "learning rate",
        [
            _Line("step", "learning_rate", "steps", "C0"),
            _Line("epoch", "learning_rate", "epochs", "C0"),
        ],
    ),
    _Panel(
        "gradient norm", [_Line("step", "gradient_norm", "steps", "C0")], may_be_logarithmic=True
    ),
    _Panel(
        "frames per second",
        [
            _Line("step", "frames_per_second", "steps", "C0"),
            _Line("epoch", "frames_per_second", "epochs", "C0"),
        ],
    ),
]


def curves(metrics: Metrics) -> "Figure":
    """Training curves, with a panel for each quantity that the run has recorded.

    Upright lines mark the best model, and the epochs after which training went back to it.

    Args:
        metrics: A run's `metrics.jsonl`, its folder, or its lines as dicts.
    """
    run = Run(metrics)
    panels = [each for each in _PANELS if any(run.series(*line[:2]) for line in each.lines)]
    if not panels:
        raise InputError(f"{run.name}: has no metrics to plot yet.")
    rows = -(-len(panels) // MOST_COLUMNS)
    columns = -(-len(panels) // rows)
    figure = new_figure(max(WIDTH, 3.6 * columns), 2.7 * rows)
    for index, panel in enumerate(panels):
        first = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first)
        _draw(axes, panel, run)
        _mark_epochs(axes, run, labelled=not index)
        if len(axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(fontsize="small", loc="best" if index else "upper right")
    return figure


def _draw(axes: "Axes", panel: _Panel, run: Run) -> None:
    found = {line: series for line in panel.lines if (series := run.series(*line[:2]))}
    drawn = []
    for line, series in found.items():
        drawn.append(panel.factor * np.array([*series.values()]))
        marker = "." if len(series) <= MOST_MARKED_POINTS else None
        style = {
            "color": line.colour,
            "alpha": 0.35 if line.kind == "step" and len(found) > 1 else 1,
        }
        axes.plot([*series], drawn[-1], label=line.label, marker=marker, **style)
    values = np.concatenate(drawn)
    if panel.may_be_logarithmic and 0 < 20 * np.nanmin(values) < np.nanmax(values):
        axes.set_yscale("log")
    axes.set(title=panel.title, xlabel="step")
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.grid(alpha=0.3)


def _mark_epochs(axes: "Axes", run: Run, labelled: bool) -> None:
    best, reverted = (
        [step for step, flag in run.series("epoch", key).items() if flag == 1]
        for key in ("best", "reverted")
    )
    for label, steps, colour, style in (
        ("best", best[-1:], "C2", "--"),
        ("went back", reverted, "C3", ":"),
    ):
        for index, step in enumerate(steps):
            shown = label if labelled and not index else None
            axes.axvline(step, color=colour, linestyle=style, linewidth=1, label=shown)
