"""The network and the data that a hybrid run starts from. Each depends on the other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nnkit._core.errors import InputError, errors_at
from nnkit.data.batching import WHOLE
from nnkit.formats import nnet3
from nnkit.formats.nnet3.transition_ids import TransitionIds
from nnkit.formats.nnet3.transitions import pdf_count
from nnkit.graph import Network
from nnkit.training.dataset import cache_options
from nnkit.training.devices import Team
from nnkit.training.tasks.hybrid.batches import UtteranceBatcher
from nnkit.training.tasks.hybrid.config import HybridConfig
from nnkit.training.tasks.hybrid.corpus import AlignedCorpus, load_corpus
from nnkit.training.tasks.hybrid.labels import aligning_model, check_same_tree, with_pdfs
from nnkit.training.tasks.kaldi.config import KaldiModelConfig
from nnkit.training.tasks.kaldi.start import fitted_to_data, read_network, with_kaldi


def prepare(
    config: HybridConfig,
    train: str | Path,
    valid: str | Path | None = None,
    initial: str | Path | None = None,
    *,
    allow_commands: bool = False,
    cache: str | Path | None = None,
    team: Team | None = None,
) -> tuple[Network, AlignedCorpus, AlignedCorpus | None]:
    """Reads the model and the data, and checks each against the other.

    Args:
        config: The run's settings.
        train: The data directory to train on.
        valid: One to validate on, in place of the config's `hold_out`.
        initial: A model to start from, in place of the config's `init` or `definition`.
        allow_commands: Whether the directories' tables may name shell commands.
        cache: A folder that keeps the features for later runs; by default a temporary one.
        team: With `cache`, its processes each store a share of the features.

    Returns:
        The network to train, the training set, and any validation set. Their labels are pdf ids,
        at the frame rate of the network's output.

    Raises:
        InputError: Names each file or utterance that cannot be used.
    """
    initial, options = initial or config.model.init, cache_options(cache, team, allow_commands)
    network = read_network(config, initial)
    tree = _tree_of(network, config.model, initial, Path(train))

    def load(directory: str | Path) -> AlignedCorpus:
        found = load_corpus(Path(directory), network, options)
        return with_pdfs(found, config.data.alignments, tree.ids, tree.pdfs)

    validation, corpus = None if valid is None else load(valid), load(train)
    _check_tree(corpus, tree, config, network.subsampling)
    if network.subsampling == 1 and not config.model.subsampling:
        # Kaldi's file has no place for it.
        network.subsampling = corpus.label_step() or 1
    corpus = corpus.subsampled(network.subsampling)
    if validation is not None:
        validation = validation.subsampled(network.subsampling)
    elif config.data.hold_out:
        corpus, validation = corpus.split(config.data.hold_out)

    batcher = UtteranceBatcher(corpus, network.signature(), config.training.batch_size, WHOLE)
    network = fitted_to_data(network, config, initial, tree.pdfs, corpus, batcher.inputs())
    if tree.new_transitions:
        network = with_kaldi(network, transition_model=tree.new_transitions)
    return network, corpus, validation


class _Tree(NamedTuple):
    """The pdfs that are trained. `new_transitions` is a transition model from another file."""

    pdfs: int
    ids: TransitionIds | None
    new_transitions: Mapping[str, Any] | None = None


def _tree_of(network: Network, settings: KaldiModelConfig, initial: object, train: Path) -> _Tree:
    own, width = network.kaldi.transition_model, network.width(network.signature().output)
    source = settings.transition_model or (None if own else aligning_model(train))
    if not source:
        return _Tree(settings.pdfs or width, _transition_ids(own, initial))
    count = pdf_count(transitions := nnet3.read_transition_model(source))
    if (size := (settings.pdfs or count) if settings.replace_output else width) != count:
        raise InputError(
            f"{source}: has {count} pdfs, but the model has {size} outputs. "
            "Set model.replace_output, and leave out model.pdfs."
        )
    return _Tree(count, _transition_ids(transitions, source), transitions)


def _transition_ids(transitions: object, source: object) -> TransitionIds | None:
    with errors_at(f"{source}: in its transition model"):
        return TransitionIds(transitions) if isinstance(transitions, dict) else None


def _check_tree(corpus: AlignedCorpus, tree: _Tree, config: HybridConfig, subsampling: int) -> None:
    stated = config.data.alignments or (config.model.pdfs and not tree.new_transitions)
    trusted = stated or corpus.largest_id + 1 == tree.pdfs
    # Subsampled labels skip the states of any HMM but a chain model's.
    if tree.ids and not trusted and (tree.ids.is_chain or subsampling == 1):
        check_same_tree(corpus, tree.ids)
