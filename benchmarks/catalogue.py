"""Every case, with its sizes drawn from a seed."""

import numpy as np

from benchmarks import components, kaldi, lstm, recognition, scaling, tables, transducer
from benchmarks.cases import Case

GROUPS = lstm, components, kaldi, tables, transducer, recognition, scaling


def cases_for(seed: int, scale: float) -> list[Case]:
    """`scale` multiplies the frames or utterances of every input."""
    return [
        case
        for index, group in enumerate(GROUPS)
        for case in group.cases(np.random.default_rng([seed, index]), scale)
    ]
