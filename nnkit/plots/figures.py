"""Making and saving figures. Matplotlib is loaded with the first one."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from nnkit._core.errors import InputError
from nnkit._core.files import write_atomically
from nnkit.graph import topology

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Value = TypeVar("Value")

FORMATS = "png", "svg", "pdf"
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For a user's text, in which a dollar sign starts no formula."""
WIDTH, HEIGHT, ROW_HEIGHT = 6.4, 3.2, 0.25


def save(figure: "Figure", path: str | Path) -> None:
    """Writes a figure to a file, which is replaced only once the new one is complete.

    Args:
        figure: Any matplotlib figure.
        path: The file's name. Its suffix, `.png`, `.svg` or `.pdf`, gives the format.

    Raises:
        InputError: If the suffix is another, or the file cannot be written.

    Example:
        >>> import pathlib
        >>> from nnkit import plots
        >>> figure = plots.curves([{"kind": "step", "step": 1, "loss": 2.5}])
        >>> plots.save(figure, "curves.pdf")
        >>> pathlib.Path("curves.pdf").read_bytes()[:4]
        b'%PDF'
    """
    import matplotlib

    path = Path(path)
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise InputError(f"{path}: expected a name ending in .png, .svg or .pdf.")
    content = io.BytesIO()
    # An SVG then holds text, which can be searched, and shown in fonts that matplotlib lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(content, format=suffix)
    write_atomically(path, content.getvalue())


def new_figure(width: float, height: float) -> "Figure":
    try:
        from nnkit.plots.notebook_figure import NotebookFigure
    except ModuleNotFoundError as error:
        raise InputError("Plots need matplotlib: install nnkit's plot extra.") from error
    return NotebookFigure(figsize=(width, height), layout="constrained")


def figure_and_axes(axes: "Axes | None", rows: int | None = None) -> tuple["Figure", "Axes"]:
    """Returns the caller's axes, or new ones with room for `rows` named rows."""
    if axes is None:
        axes = new_figure(WIDTH, HEIGHT if rows is None else 1 + ROW_HEIGHT * rows).add_subplot()
    return cast("Figure", axes.get_figure(root=True)), axes


def name_rows(axes: "Axes", names: list[str]) -> None:
    """Labels the y axis with `names`, the first at the top."""
    axes.set_yticks(range(len(names)), names, **VERBATIM)
    axes.set_ylim(len(names) - 0.5, -0.5)


def add_legend(axes: "Axes", artists: Mapping[str, "Artist"]) -> None:
    for text in axes.legend([*artists.values()], [*artists], fontsize="small").get_texts():
        text.set(**VERBATIM)


def matching(table: Mapping[str, Value], pattern: str, what: str) -> dict[str, Value]:
    """Selects entries by name. As in a network's edits, only `*` is special, and one must match."""
    found = {name: table[name] for name in topology.matching(table, pattern)}
    if not found:
        known = f" that matches {pattern!r}, among {[*table][:10]}" if table else ""
        raise ValueError(f"There is no {what}{known}.")
    return found
