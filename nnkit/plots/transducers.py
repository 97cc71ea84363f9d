"""Plots of a transducer's lattice and n-best lists."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nnkit._core.scoring import word_errors
from nnkit.plots.figures import VERBATIM, figure_and_axes, name_rows
from nnkit.transducer import Alignment, Edges, Hypothesis
from nnkit.transducer.risk import Spell, Words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def lattice(
    occupancy: Edges,
    alignment: Alignment | None = None,
    *,
    row: int = 0,
    labels: Sequence[str] | None = None,
    axes: "Axes | None" = None,
) -> "Figure":
    """Plots the posterior of each node of one utterance's lattice, and its likeliest path.

    Args:
        occupancy: The posteriors of a batch's edges, from `Transducer.occupancy`.
        alignment: The batch's likeliest paths, from `Transducer.align`. None draws no path.
        row: The utterance's index in the batch.
        labels: The transcript's tokens as text, to write beside the edges that emit them. None
            numbers the axis instead.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If `row` is outside the batch, the utterance has no path through its lattice,
            or `labels` is not as long as its transcript.
    """
    batch = len(occupancy.blank)
    if not -batch <= row < batch:
        raise ValueError(f"row is {row}, but the batch has {batch} utterances.")
    visits = np.asarray(occupancy.blank[row] + occupancy.label[row], float)
    if not (visits > 0).any():
        raise ValueError(f"Utterance {row} has no path through its lattice.")
    # Every path leaves the last node by a blank, and none reaches the padding.
    time, count = np.argwhere(visits > 0).max(axis=0) + np.array([1, 0])
    if labels is not None and len(labels) != count:
        raise ValueError(f"There are {len(labels)} labels, but utterance {row} has {count}.")

    figure, axes = figure_and_axes(axes)
    nodes = visits[:time, : count + 1].T
    image = axes.imshow(
        nodes, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto", interpolation="nearest"
    )
    figure.colorbar(image, ax=axes, label="posterior")
    if alignment is not None:
        frames = np.asarray(alignment.frames[row])[:count]
        times, positions = [0, *np.repeat(frames, 2), time - 1], np.repeat(np.arange(count + 1), 2)
        axes.plot(times, positions, color="C1", linewidth=2)
    axes.locator_params(integer=True)
    axes.set(xlabel="frame", ylabel="labels emitted")
    if labels is not None:
        axes.set_yticks(np.arange(count) + 0.5, labels, **VERBATIM)
        axes.set_ylabel("label")
    return figure


def nbest(
    entries: Sequence[Hypothesis],
    spell: Spell | None = None,
    *,
    reference: Words | None = None,
    axes: "Axes | None" = None,
) -> "Figure":
    """Plots the posterior of each hypothesis of one n-best list as a bar.

    Args:
        entries: One utterance's hypotheses, from a search's `lists()`.
        spell: A function from token ids to words. None shows the ids.
        reference: The true words. Each bar then says how many word errors it has, and is green if
            it has none.
        axes: Where to draw. None makes a new figure.

    Returns:
        The figure that holds the plot.

    Raises:
        ValueError: If `entries` is empty.
    """
    if not entries:
        raise ValueError("The n-best list is empty.")
    figure, axes = figure_and_axes(axes, len(entries))
    transcripts = [spell(each.tokens) if spell else [*map(str, each.tokens)] for each in entries]
    notes, colours = [f"{each.posterior:.2f}" for each in entries], ["C0"] * len(entries)
    if reference is not None:
        for index, words in enumerate(transcripts):
            errors = word_errors([reference], [words]).errors
            notes[index] += f", {errors} error{'s' * (errors != 1)}"
            colours[index] = "C0" if errors else "C2"
    bars = axes.barh(range(len(entries)), [each.posterior for each in entries], color=colours)
    axes.bar_label(bars, notes, padding=4, fontsize="small")
    name_rows(axes, [" ".join(words) or "(empty)" for words in transcripts])
    axes.margins(x=0.3)
    axes.set_xlabel("posterior")
    return figure
