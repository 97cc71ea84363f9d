"""Runs notebooks and stores their outputs: `python notebooks/execute.py NOTEBOOK...`."""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient


def execute(notebook):
    """In an empty folder. Times and warnings, which differ between machines, are not kept."""
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False).execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:]:
        nbformat.write(execute(nbformat.read(path, as_version=4)), path)
