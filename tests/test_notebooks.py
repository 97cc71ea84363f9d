"""Each notebook asserts what its text claims, so to run it is to test it."""

import re

import nbformat
import pytest

from notebooks.execute import execute
from tests.conftest import ROOT

NOTEBOOKS = ["lstm", "training-rules", "network", "transducer"]


def read(name):
    return nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)


def shown(notebook):
    """The kinds of result of each cell."""
    return [
        [sorted(each.get("data", ())) for each in cell.outputs if each.output_type != "stream"]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def test_every_notebook_is_listed():
    assert {each.stem for each in (ROOT / "notebooks").glob("*.ipynb")} == set(NOTEBOOKS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_stored_outputs_are_complete_small_and_clean(name):
    notebook, text = read(name), (ROOT / f"notebooks/{name}.ipynb").read_text("utf-8")
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == [*range(1, len(counts) + 1)]
    assert len(text.encode()) < 150_000
    assert '"image/png"' in text
    assert not re.search(r'"stderr"|"traceback"|site-packages|[ "\']/(home|root|tmp|Users)/', text)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_and_shows_what_is_stored(name):
    assert shown(execute(read(name))) == shown(read(name))
