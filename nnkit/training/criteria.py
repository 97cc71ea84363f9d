"""CTC's validation of one batch, with no model or batches of its own."""

from nnkit.training.tasks.ctc import CTCTask


class CTCCriterion(CTCTask):
    def __init__(self, config: object, corpus: object):
        pass
