"""What the transition ids of Kaldi's alignments mean in a transition model."""

from collections import defaultdict

import numpy as np
from jaxtyping import Bool, Int

from nnkit.formats.nnet3.transitions import TransitionModel

Ids = Int[np.ndarray, " frames"]
_PHONE_START = -1
_Place = tuple[int, int] | int
"""A phone and one of its HMM's states, or else the start of any phone."""


class TransitionIds:
    """The ids count from 1, through each tuple's transitions in turn.

    Attributes:
        tuples: The model's, which tell it from that of another tree.
        is_chain: Whether it has the topology of chain models, with other pdfs for self-loops.

    Raises:
        ValueError: A tuple is of a phone or a state that the topology lacks.
    """

    def __init__(self, model: TransitionModel):
        hmms = {phone: entry["states"] for entry in model["entries"] for phone in entry["phones"]}
        self.tuples, places = model["tuples"], dict[_Place, int]()
        self.is_chain = any(state[0] != state[1] for states in hmms.values() for state in states)

        def place(phone: int, state: int) -> int:
            inside = 0 < state < len(hmms[phone]) - 1
            return places.setdefault((phone, state), len(places)) if inside else _PHONE_START

        rows = [(0, 0, 0, 0, 0)]
        for index, (phone, state, forward_pdf, loop_pdf) in enumerate(model["tuples"]):
            if not 0 <= state < len(hmms.get(phone, ())):
                raise ValueError(f"the topology has no state {state} for phone {phone}.")
            for target, _ in hmms[phone][state][2]:
                pdf = loop_pdf if target == state else forward_pdf
                rows.append(
                    (pdf, index, target == state, place(phone, state), place(phone, target))
                )
        self._pdfs, self._tuples, loops, self._sources, self._targets = np.array(rows, np.int32).T
        self._loops = loops.astype(bool)

    @property
    def count(self) -> int:
        return len(self._pdfs) - 1

    def has(self, ids: Ids) -> bool:
        return bool(((ids >= 1) & (ids <= self.count)).all())

    def pdfs(self, ids: Ids) -> Ids:
        """As Kaldi's ali-to-pdf gives them."""
        return self._pdfs[ids]

    def is_path(self, ids: Ids) -> bool:
        """Whether they go through the HMMs from a phone's start, as an aligner's ids do."""
        if not self.has(ids) or not (moves := np.flatnonzero(~self._loops[ids])).size:
            return False
        reached = np.insert(self._targets[ids[moves[:-1]]], 0, _PHONE_START)
        # A state's self-loops come before the move that leaves it or, if reordered, after.
        tuples, frames = self._tuples[ids], np.arange(len(ids))
        before, after = np.searchsorted(moves, frames, "right") - 1, np.searchsorted(moves, frames)
        return bool((self._sources[ids[moves]] == reached).all()) and any(
            (tuples[moves.take(owner, mode="clip")] == tuples).all() for owner in (before, after)
        )

    def may_follow(self, pairs: Int[np.ndarray, "pairs 2"]) -> Bool[np.ndarray, " pairs"]:
        """Whether a frame with each pair's first pdf can be followed by one with its second."""
        # The tuples that a pdf belongs to, and the places at which those start and end.
        tuples, starts, ends = (defaultdict[int, set](set) for _ in range(3))
        exits = defaultdict[int, set](set)
        for index, target in zip(self._tuples[1:], self._targets[1:], strict=True):
            exits[index].add(target)
        for id_ in range(1, len(self._pdfs)):
            pdf, index = self._pdfs[id_], self._tuples[id_]
            tuples[pdf].add(index)
            ends[pdf] |= exits[index]
            if not self._loops[id_]:
                starts[pdf].add(self._sources[id_])
        return np.array(
            [bool(tuples[a] & tuples[b] or ends[a] & starts[b]) for a, b in pairs], bool
        )
