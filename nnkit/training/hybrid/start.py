"""The network and the data that a run starts from. Each depends on the other."""

from pathlib import Path

from nnkit import formats, layers
from nnkit.errors import InputError
from nnkit.formats import nnet1, nnet3
from nnkit.formats.nnet3.transitions import pdf_count
from nnkit.graph import Network
from nnkit.graph.precomputing import Accumulator
from nnkit.training.corpus import cache_options
from nnkit.training.hybrid.batches import Utterances
from nnkit.training.hybrid.config import MOST_PDFS, HybridConfig
from nnkit.training.hybrid.corpus import AlignedCorpus, load_corpus
from nnkit.training.hybrid.output_layer import with_new_output
from nnkit.training.hybrid.ports import Ports
from nnkit.training.hybrid.priors import with_kaldi_metadata
from nnkit.training.sampling import sample_of
from nnkit.training.team import Team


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
    """The network to train, and the training and validation sets.

    Args:
        initial: A model to start from, in place of the config's `init` or `definition`.
        cache, team: As for `load_corpora`.

    Raises:
        InputError: Names each file or utterance that cannot be used.
    """
    settings, initial = config.model, initial or config.model.init
    network = _read_network(config, initial)
    options = network, config.data.cmvn, cache_options(cache, team, allow_commands)
    validation = None if valid is None else load_corpus(Path(valid), *options)
    corpus = load_corpus(Path(train), *options)
    if validation is None and config.data.hold_out:
        corpus, validation = corpus.split(config.data.hold_out)

    corpora = [corpus] if validation is None else [corpus, validation]
    pdfs = network.width(Ports.of(network).output)
    if settings.replace_output:
        pdfs = settings.pdfs or min(max(each.largest_id for each in corpora) + 1, MOST_PDFS)
    for each in corpora:
        each.check_ids(pdfs)
    try:
        if settings.replace_output:
            network = with_new_output(network, pdfs)
        if settings.normalise and initial is None:
            network = _normalising(network, corpus)
        batches = Utterances(corpus, Ports.of(network), config.training.batch_size).epoch()
        network = network.precompute(((b.inputs, b.lengths) for b in batches), again=False)
    except ValueError as error:
        raise InputError(f"{initial or settings.definition}: {error}") from error
    if settings.transition_model:
        network = _with_transitions(network, settings.transition_model, pdfs)
    return network, corpus, validation


def _read_network(config: HybridConfig, initial: str | Path | None) -> Network:
    settings = config.model
    if initial is not None:
        network = formats.load(initial)
    elif settings.definition is not None:
        network = formats.read_definition(settings.definition, config.seed)
    else:
        raise InputError("No model: set model.definition or model.init, or pass --init.")
    if settings.feature_transform:
        network = nnet1.with_transform(network, formats.load(settings.feature_transform))
    network.subsampling = settings.subsampling or network.subsampling
    return network


def _normalising(network: Network, corpus: AlignedCorpus) -> Network:
    """With fixed layers, rather than precomputed nodes, since both of Kaldi's formats have them."""
    seen = Accumulator.of(sample_of(corpus.features))
    shift, scale = layers.FixedBias(-seen.mean), layers.FixedScale(seen.inverse_deviation)
    centred = network.insert(Ports.of(network).features, "normalise.shift", shift)
    return centred.insert("normalise.shift", "normalise.scale", scale)


def _with_transitions(network: Network, path: Path, pdfs: int) -> Network:
    transitions = nnet3.read_transition_model(path)
    if (count := pdf_count(transitions)) != pdfs:
        raise InputError(f"{path}: has {count} pdfs, but the model has {pdfs} outputs.")
    return with_kaldi_metadata(network, transition_model=transitions)
