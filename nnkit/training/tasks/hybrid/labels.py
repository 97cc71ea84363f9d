"""From the ids in a directory's alignments to the pdfs of the model's outputs."""

from pathlib import Path
from typing import Literal

import numpy as np

from nnkit._core.errors import InputError, raise_problems
from nnkit.data.stored import aligner_archives
from nnkit.formats.nnet3.transition_ids import TransitionIds
from nnkit.formats.nnet3.transitions import read_transition_model
from nnkit.training.tasks.hybrid.corpus import AlignedCorpus

Kind = Literal["pdfs", "transitions"]

# A step from one pdf to another that is seen this often is no slip of an aligner or an edit.
_RECURRING = 8
# A chain model's own best pdf of each frame takes a quarter, and another tree's ids over 40%.
_MAX_IMPOSSIBLE_SHARE = 1 / 3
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
    directory = corpus.directory
    if stated == "transitions" or (stated is None and _has_transitions(corpus, transitions, pdfs)):
        if transitions is None:
            raise InputError(
                f"{directory}: its alignments have transition ids, and there is no transition "
                "model to convert them. Name the .mdl that aligned them as model.transition_model; "
                "or, if they are pdf ids, set data.alignments to pdfs."
            )
        if fault := _misfit(corpus, transitions, trusted=stated is not None):
            remedy = "" if stated else " Otherwise set data.alignments to transitions or pdfs."
            raise InputError(f"{directory}: {fault}. {_OTHER_TREE}{remedy}")
        corpus = corpus.relabelled(transitions.pdfs(each.labels) for each in corpus.examples)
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
    if impossible > _MAX_IMPOSSIBLE_SHARE * counts.sum():
        raise InputError(
            f"{corpus.directory}: its pdf ids do not follow the HMMs of the model's transition "
            f"model. {_OTHER_TREE} Otherwise set data.alignments to pdfs."
        )


def aligning_model(directory: Path) -> Path | None:
    """Kaldi's scripts leave a copy of it beside their ali.*.gz, to which these may be links."""
    models = (path.resolve().with_name("final.mdl") for path in aligner_archives(directory))
    return next((path for path in models if path.exists()), None)


def _misfit(corpus: AlignedCorpus, transitions: TransitionIds, trusted: bool) -> str | None:
    """Why the corpus's transition ids are not those of this transition model, if they are not."""
    fits, examples = transitions.has if trusted else transitions.is_path, corpus.examples
    if odd := [each.key for each in examples if not fits(each.labels)]:
        fault = f"ids outside 1 to {transitions.count}" if trusted else "ids that are no path"
        return (
            f"{len(odd)} of its {len(examples)} alignments, such as {odd[0]}, have {fault} in the "
            "transition model"
        )
    if trusted:
        return None
    if path := aligning_model(corpus.directory):
        same = read_transition_model(path)["tuples"] == transitions.tuples
        return None if same else f"it was aligned by {path}, which has another transition model"
    # Where any state may follow any other, a GMM's ids make paths too.
    if transitions.is_chain and corpus.label_step() == 1:
        return "its alignments are not subsampled, as a chain model's transition ids would be"
    return None


def _has_transitions(corpus: AlignedCorpus, transitions: TransitionIds | None, pdfs: int) -> bool:
    if corpus.from_aligner or transitions is None:
        return corpus.from_aligner
    paths = sum(transitions.is_path(each.labels) for each in corpus.examples)
    if 2 * paths <= len(corpus.examples):
        return False
    if corpus.largest_id < pdfs:
        raise InputError(
            f"{corpus.directory}: its alignments could be of pdf ids or of transition ids. Set "
            "data.alignments to pdfs or transitions."
        )
    return True
