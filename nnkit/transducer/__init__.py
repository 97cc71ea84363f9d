"""Transducers (RNN-T): the model, its losses, its searches and minimum-risk training."""

from nnkit._core.scoring import WordErrors, word_errors, words_of_pieces
from nnkit.transducer.best_first import best_first_search
from nnkit.transducer.hypotheses import Hypotheses, Hypothesis, SearchState
from nnkit.transducer.joint import Joint
from nnkit.transducer.joint_weights import JointWeights
from nnkit.transducer.lattice import Alignment, Edges
from nnkit.transducer.losses import (
    PrunedLoss,
    fused_rnnt_loss,
    pruned_rnnt_loss,
    rnnt_align,
    rnnt_loss,
    rnnt_occupancy,
)
from nnkit.transducer.model import SimpleJoint, Transducer
from nnkit.transducer.predictors import LSTMPredictor, StatelessPredictor
from nnkit.transducer.risk import (
    Candidates,
    RiskLoss,
    expected_risk,
    score_candidates,
    select_minimum_risk,
    word_risk,
)
from nnkit.transducer.search import beam_search, greedy_search

__all__ = [
    "Alignment",
    "Candidates",
    "Edges",
    "Hypotheses",
    "Hypothesis",
    "Joint",
    "JointWeights",
    "LSTMPredictor",
    "PrunedLoss",
    "RiskLoss",
    "SearchState",
    "SimpleJoint",
    "StatelessPredictor",
    "Transducer",
    "WordErrors",
    "beam_search",
    "best_first_search",
    "expected_risk",
    "fused_rnnt_loss",
    "greedy_search",
    "pruned_rnnt_loss",
    "rnnt_align",
    "rnnt_loss",
    "rnnt_occupancy",
    "score_candidates",
    "select_minimum_risk",
    "word_errors",
    "word_risk",
    "words_of_pieces",
]
