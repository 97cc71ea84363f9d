"""A transducer's lattice and n-best lists."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nnkit._core.scoring import word_errors
from nnkit.plots.figures import VERBATIM, figure_and_axes, name_rows
from nnkit.transducer import Alignment, Hypothesis
from nnkit.transducer.lattice import Edges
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
    """The chance that one utterance's path visits each node, and its likeliest path.

    Args:
        occupancy: From `Transducer.occupancy`.
        alignment: From `Transducer.align`.
        row: The utterance's place in the batch.
        labels: The transcript's tokens as text, to write beside the edges that emit them.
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
    """The posterior of each entry of one n-best list.

    Args:
        entries: One of a search's `lists()`.
        spell: From token ids to words. Without it, the ids are shown.
        reference: The true words. Each bar then says how many errors it has.
    """
    if not entries:
        raise ValueError("The n-best list is empty.")
    figure, axes = figure_and_axes(axes, len(entries))
    spelt = [spell(each.tokens) if spell else [*map(str, each.tokens)] for each in entries]
    notes, colours = [f"{each.posterior:.2f}" for each in entries], ["C0"] * len(entries)
    if reference is not None:
        for index, words in enumerate(spelt):
            errors = word_errors([reference], [words]).errors
            notes[index] += f", {errors} error{'s' * (errors != 1)}"
            colours[index] = "C0" if errors else "C2"
    bars = axes.barh(range(len(entries)), [each.posterior for each in entries], color=colours)
    axes.bar_label(bars, notes, padding=4, fontsize="small")
    name_rows(axes, [" ".join(words) or "(empty)" for words in spelt])
    axes.margins(x=0.3)
    axes.set_xlabel("posterior")
    return figure
