"""A figure that shows itself in a notebook, with no need of pyplot's global state."""

import io

from matplotlib.figure import Figure
from PIL import Image


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        full, small = io.BytesIO(), io.BytesIO()
        self.savefig(full, format="png")
        # A palette makes what a notebook stores much smaller.
        image = Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        image.save(small, format="png", optimize=True)
        return small.getvalue()
