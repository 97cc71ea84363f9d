"""From the ids in a directory's alignments to the pdfs of the model's outputs."""

from typing import Literal

import numpy as np

from nnkit.errors import InputError, raise_problems
from nnkit.formats.nnet3.transition_ids import TransitionIds
from nnkit.training.hybrid.corpus import AlignedCorpus

Kind = Literal["pdfs", "transitions"]

# A step from one pdf to another that is seen this often is no slip of an aligner or an edit.
_RECURRING = 8
_MOST_IMPOSSIBLE_SHARE = 0.25
_OTHER_TREE = (
    "If they are of another tree, set model.replace_output, and name the .mdl that aligned them "
    "as model.transition_model."
)


def with_pdfs(
    corpus: AlignedCorpus, stated: Kind | None, transitions: TransitionIds | None, pdfs: int
) -> AlignedCorpus:
    """Converts transition ids, and checks that every label is one of the `pdfs`.

    Unless `stated`, ids are converted only if they are all paths through the transition model.
    """
    directory, examples = corpus.directory, corpus.examples
    if stated == "transitions" or (stated is None and _has_transitions(corpus, transitions, pdfs)):
        if transitions is None:
            raise InputError(
                f"{directory}: its alignments have transition ids, and there is no transition "
                "model to convert them. Name the .mdl that aligned them as model.transition_model; "
                "or, if they are pdf ids, set data.alignments to pdfs."
            )
        fits = transitions.has if stated else transitions.is_path
        if odd := [each.key for each in examples if not fits(each.labels)]:
            fault = f"ids outside 1 to {transitions.count}" if stated else "ids that are no path"
            remedy = "" if stated else " Otherwise set data.alignments to transitions or pdfs."
            raise InputError(
                f"{directory}: {len(odd)} of its {len(examples)} alignments, such as {odd[0]}, "
                f"have {fault} in the transition model. {_OTHER_TREE}{remedy}"
            )
        corpus = corpus.relabelled(transitions.pdfs(each.labels) for each in examples)
    beyond = [each for each in corpus.examples if each.labels.max() >= pdfs]
    raise_problems(
        [
            f"{directory}: {each.key} has pdf id {each.labels.max()}, expected 0 to {pdfs - 1}. "
            f"{len(beyond)} alignments have such ids, which may be transition ids. {_OTHER_TREE}"
            for each in beyond[:1]
        ]
    )
    return corpus


def check_same_tree(corpus: AlignedCorpus, transitions: TransitionIds) -> None:
    """Pdf ids of a smaller tree are all in range, but keep taking steps that these HMMs lack."""
    steps = np.concatenate(
        [np.column_stack([each.labels[:-1], each.labels[1:]]) for each in corpus.examples[:4096]]
    )
    pairs, counts = np.unique(steps[steps[:, 0] != steps[:, 1]], axis=0, return_counts=True)
    impossible = counts[(counts >= _RECURRING) & ~transitions.may_follow(pairs)].sum()
    if impossible > _MOST_IMPOSSIBLE_SHARE * counts.sum():
        raise InputError(
            f"{corpus.directory}: its pdf ids do not follow the HMMs of the model's transition "
            f"model. {_OTHER_TREE} Otherwise set model.pdfs."
        )


def _has_transitions(corpus: AlignedCorpus, transitions: TransitionIds | None, pdfs: int) -> bool:
    if corpus.from_aligner or transitions is None:
        return corpus.from_aligner
    if 2 * sum(transitions.is_path(each.labels) for each in corpus.examples) <= len(
        corpus.examples
    ):
        return False
    if corpus.largest_id < pdfs:
        raise InputError(
            f"{corpus.directory}: its alignments could be of pdf ids or of transition ids. Set "
            "data.alignments to pdfs or transitions."
        )
    return True
