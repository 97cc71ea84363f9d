"""A table that prints as text, and shows as HTML in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Table:
    """Rows of values that print as aligned text, and show as HTML in a notebook.

    Attributes:
        columns: The headings.
        rows: A value for each heading. `None` shows as an empty cell.
        caption: A line that goes with the table, such as its totals.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""

    def column(self, name: str) -> list[Any]:
        """Takes one column's values.

        Args:
            name: Its heading.

        Returns:
            A value for each row.
        """
        return [row[self.columns.index(name)] for row in self.rows]

    def __repr__(self) -> str:
        lines = [list(self.columns), *([*map(_text, row)] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = [str.rjust if right else str.ljust for right in self._numeric()]
        text = (
            "  ".join(align(cell, n) for align, cell, n in zip(aligned, line, widths, strict=True))
            for line in lines
        )
        return "\n".join([*map(str.rstrip, text), self.caption]).rstrip()

    def _repr_html_(self) -> str:
        sides = ["right" if right else "left" for right in self._numeric()]

        def line(tag: str, cells: Sequence[Any]) -> str:
            parts = (
                f'<{tag} style="text-align: {side}">{html.escape(_text(cell))}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        caption = f"<caption>{html.escape(self.caption)}</caption>"
        head = line("th", self.columns)
        return f"<table>{caption}<thead>{head}</thead><tbody>{body}</tbody></table>"

    def _numeric(self) -> list[bool]:
        return [any(isinstance(cell, int | float) for cell in self.column(n)) for n in self.columns]


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}"
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)
