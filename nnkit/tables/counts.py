"""Files of frame counts, such as `ali_train_pdf.counts`, from which priors are made."""

from pathlib import Path

import numpy as np

from nnkit._core.errors import InputError
from nnkit.tables.reader import open_input


def read_counts(path: str | Path, *, allow_commands: bool = False) -> np.ndarray:
    """Reads how many frames each pdf has, as Kaldi's analyze-counts writes it.

    Args:
        path: A file that holds one vector. A string may be anything that `open_input` takes.
        allow_commands: Whether `path` may be a shell command.

    Returns:
        The counts, a float64 vector.

    Raises:
        InputError: The file cannot be read, or its counts are negative, infinite or all zero.
    """
    with open_input(path, allow_commands=allow_commands) as reader:
        counts = reader.vector().astype(np.float64)
    if not ((counts >= 0).all() and 0 < counts.sum() < np.inf):
        raise InputError(
            f"{path}: expected finite frame counts that are not negative, and not all 0."
        )
    return counts
