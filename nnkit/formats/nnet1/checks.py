"""Whether a component's fields agree. Each check raises a `ValueError` that says how they do not.

Kaldi leaves most of this to assertions, which a build may lack.
"""

from collections.abc import Sequence

import numpy as np

from nnkit._core.checks import check_range
from nnkit.formats.nnet1.fields import Record
from nnkit.formats.nnet1.table import TYPES
from nnkit.formats.reading import MAX_SIZE
from nnkit.functional.windows import MAX_SHIFT


def check_header(record: Record, earlier: Sequence[Record]) -> None:
    """The two widths, of a component that comes after the `earlier` ones."""
    check_range("The input width", record.in_features, 1, MAX_SIZE)
    check_range("The output width", record.out_features, 1, MAX_SIZE)
    if earlier and record.in_features != earlier[-1].out_features:
        raise ValueError(
            f"The input width is {record.in_features}, expected {earlier[-1].out_features}, "
            "which the component before it gives."
        )


def check_settings(record: Record) -> None:
    for name in TYPES[record.kind].sizes:
        if name not in record.settings:
            raise ValueError(f"expected <{name}>.")
        check_range(f"<{name}>", record.settings[name], 1, MAX_SIZE)
    for name in TYPES[record.kind].settings:
        # A bound that is not positive is off.
        least = -np.inf if name.endswith(("Clip", "Norm")) else 0
        most = 1 if name == "DropoutRate" else np.inf
        check_range(f"<{name}>", record.settings[name], least, most, below=True)


def check_data(record: Record) -> None:
    fields = TYPES[record.kind]
    for weight in fields.weights:
        values, shape = record.weights[weight.name], weight.shape(record)
        if values.shape != shape:
            raise ValueError(f"{weight.name} has shape {values.shape}, expected {shape}.")
        if not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise ValueError(f"{weight.name} has NaN or infinite values, expected finite ones.")
    least, most = (-MAX_SHIFT, MAX_SHIFT) if record.kind == "Splice" else (1, record.in_features)
    for value in record.integers:
        check_range("An entry", value, least, most)
    if (implied := fields.out_features(record)) != record.out_features:
        raise ValueError(f"The output width is {record.out_features}, expected {implied}.")
