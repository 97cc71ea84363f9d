"""Brings the arrays of an earlier release's checkpoint up to date."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_COMPONENTS = ":network:components:"
_CTC_NAMES = {
    ":lstm:": f"{_COMPONENTS}lstm:",
    ":output:": f"{_COMPONENTS}logits:",
    ":feature_mean:": f"{_COMPONENTS}centred:bias:",
    ":feature_scale:": f"{_COMPONENTS}normalised:scales:",
}


def migrated(stored: Mapping[str, Any], fresh: Mapping[str, Any]) -> Mapping[str, Any]:
    """Up to 0.4.0, the built-in CTC model was not a network. `fresh` is a new run's state."""
    if "state:rest:feature_mean:value" not in stored:
        return stored
    # A network's random stream and its softmax's statistics, which change no weight.
    arrays = {n: fresh[n] for n in fresh if re.search(":network:(rngs|components:output):", n)}
    for name, array in stored.items():
        if ":feature_mean:" in name:
            array = np.negative(array)
        elif ":output:kernel:" in name:
            array = np.transpose(array)
        arrays[re.sub("|".join(_CTC_NAMES), lambda old: _CTC_NAMES[old[0]], name)] = array
    return arrays
