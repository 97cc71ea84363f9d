"""The network and the data that a run starts from. Each depends on the other."""

from pathlib import Path

from nnkit import formats, layers
from nnkit._core.errors import InputError
from nnkit.data.cmvn import NO_CMVN, CmvnConfig, cmvn_of
from nnkit.formats import nnet1, nnet3, recipe_files
from nnkit.formats.file_kinds import is_container
from nnkit.formats.nnet3.transition_ids import TransitionIds
from nnkit.formats.nnet3.transitions import pdf_count
from nnkit.graph import Network
from nnkit.graph.edit.precomputing import Accumulator
from nnkit.training.corpus import cache_options
from nnkit.training.hybrid.batches import Utterances
from nnkit.training.hybrid.config import HybridConfig, HybridModelConfig
from nnkit.training.hybrid.corpus import AlignedCorpus, load_corpus
from nnkit.training.hybrid.labels import aligning_model, check_same_tree, with_pdfs
from nnkit.training.hybrid.output_layer import final_softmax, with_new_output
from nnkit.training.hybrid.ports import Ports
from nnkit.training.hybrid.priors import with_kaldi_metadata, with_priors_beside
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
    """Reads the model and the data, and checks each against the other.

    Args:
        config: The run's settings.
        train: The data directory to train on.
        valid: One to validate on, in place of the config's `hold_out`.
        initial: A model to start from, in place of the config's `init` or `definition`.
        allow_commands: Whether the directories' tables may name shell commands.
        cache, team: As for `load_corpora`.

    Returns:
        The network to train, the training set, and any validation set. Their labels are pdf ids,
        at the frame rate of the network's output.

    Raises:
        InputError: Names each file or utterance that cannot be used.
    """
    settings, initial = config.model, initial or config.model.init
    network = _read_network(config, initial)
    transitions = network.metadata.get("kaldi", {}).get("transition_model")
    pdfs = settings.pdfs or network.width(Ports.of(network).output)
    source = settings.transition_model or (None if transitions else aligning_model(Path(train)))
    if source:
        transitions = nnet3.read_transition_model(source)
        pdfs = _checked_size(network, settings, source, pdf_count(transitions))
    ids = _ids_of(transitions, source or initial)
    options = cache_options(cache, team, allow_commands)

    def load(directory: str | Path) -> AlignedCorpus:
        found = load_corpus(Path(directory), network, cmvn_of(network.metadata) or NO_CMVN, options)
        return with_pdfs(found, config.data.alignments, ids, pdfs)

    validation, corpus = None if valid is None else load(valid), load(train)
    trusted = (
        config.data.alignments or (settings.pdfs and not source) or corpus.largest_id + 1 == pdfs
    )
    # Subsampled labels skip the states of any HMM but a chain model's.
    if ids and not trusted and (ids.is_chain or network.subsampling == 1):
        check_same_tree(corpus, ids)
    if network.subsampling == 1 and not settings.subsampling:
        # Kaldi's file has no place for it.
        network.subsampling = corpus.label_step() or 1
    corpus = corpus.subsampled(network.subsampling)
    if validation is not None:
        validation = validation.subsampled(network.subsampling)
    elif config.data.hold_out:
        corpus, validation = corpus.split(config.data.hold_out)

    try:
        if settings.replace_output:
            network = with_new_output(network, pdfs)
        if settings.normalise and initial is None:
            network = _normalising(network, corpus)
        batches = Utterances(corpus, Ports.of(network), config.training.batch_size).epoch()
        network = network.precompute(((b.inputs, b.lengths) for b in batches), again=False)
    except ValueError as error:
        raise InputError(f"{initial or settings.definition}: {error}") from error
    if source:
        network = with_kaldi_metadata(network, transition_model=transitions)
    return network, corpus, validation


def _read_network(config: HybridConfig, initial: str | Path | None) -> Network:
    settings = config.model
    if initial is not None:
        network = _trained_network(config, Path(initial))
        kaldi = network.metadata.get("kaldi", {})
        # A chain model's raw file has no place to say that it has no priors.
        if kaldi.get("format") == "nnet3" and "priors" not in kaldi and not final_softmax(network):
            network = with_kaldi_metadata(network, priors=[])
    elif settings.definition is not None:
        network = formats.read_definition(settings.definition, config.seed)
    else:
        raise InputError("No model: set model.definition or model.init, or pass --init.")
    if settings.feature_transform:
        network = nnet1.with_transform(network, formats.load(settings.feature_transform))
    if "cmvn" in config.data.model_fields_set:
        network = _with_cmvn(network, config.data.cmvn)
    network.subsampling = settings.subsampling or network.subsampling
    return network


def _trained_network(config: HybridConfig, path: Path) -> Network:
    """With what a Kaldi model's folder says of it."""
    network = formats.load(path)
    if is_container(path):
        return network
    transform = path.with_name(recipe_files.TRANSFORM_FILE)
    if transform.exists() and "feature_transform" not in config.model.model_fields_set:
        raise InputError(
            f"{transform}: Kaldi's scripts put it in front of this folder's models. Name it as "
            "model.feature_transform; or, if the model or the features have it, set that to none."
        )
    if "cmvn" not in config.data.model_fields_set:
        try:
            network = _with_cmvn(network, recipe_files.cmvn_beside(path) or NO_CMVN)
        except InputError as error:
            raise InputError(f"{error} Set data.cmvn to say how to normalise.") from error
    network.subsampling = recipe_files.subsampling_beside(path) or 1
    return network if config.model.replace_output else with_priors_beside(network, path)


def _with_cmvn(network: Network, cmvn: CmvnConfig) -> Network:
    metadata = {key: value for key, value in network.metadata.items() if key != "cmvn"}
    metadata |= {"cmvn": cmvn.model_dump()} if cmvn.means else {}
    if metadata == network.metadata:
        return network
    return network.finished(network.draft(), metadata=metadata)


def _normalising(network: Network, corpus: AlignedCorpus) -> Network:
    """With fixed layers, rather than precomputed nodes, since both of Kaldi's formats have them."""
    seen = Accumulator.of(sample_of(corpus.features))
    shift, scale = layers.FixedBias(-seen.mean), layers.FixedScale(seen.inverse_deviation)
    centred = network.insert(Ports.of(network).features, "normalise.shift", shift)
    return centred.insert("normalise.shift", "normalise.scale", scale)


def _checked_size(network: Network, settings: HybridModelConfig, source: Path, count: int) -> int:
    own = network.width(Ports.of(network).output)
    if (size := (settings.pdfs or count) if settings.replace_output else own) != count:
        raise InputError(
            f"{source}: has {count} pdfs, but the model has {size} outputs. "
            "Set model.replace_output, and leave out model.pdfs."
        )
    return size


def _ids_of(transitions: object, source: object) -> TransitionIds | None:
    try:
        return TransitionIds(transitions) if isinstance(transitions, dict) else None
    except ValueError as error:
        raise InputError(f"{source}: in its transition model, {error}") from error
