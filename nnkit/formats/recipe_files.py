"""What Kaldi's scripts keep beside a model, since its file has no place for it."""

import logging
from pathlib import Path

import numpy as np
from jaxtyping import Float

from nnkit._core.errors import InputError
from nnkit._core.files import is_stream, read_text
from nnkit.data import CmvnConfig
from nnkit.data.cmvn import cmvn_of
from nnkit.graph import Network
from nnkit.tables import parse_boolean, read_counts

logger = logging.getLogger(__name__)

CMVN_FILE, SUBSAMPLING_FILE = "cmvn_opts", "frame_subsampling_factor"
COUNTS_FILE, TRANSFORM_FILE = "pdf.counts", "final.feature_transform"
MAX_SUBSAMPLING = 100


def cmvn_beside(model: Path) -> CmvnConfig | None:
    """How Kaldi's scripts would normalise the features of `model`, if its folder says."""
    path = model.with_name(CMVN_FILE)
    for name in "online_cmvn", "online_cmvn_opts":
        if model.with_name(name).exists():
            raise InputError(f"{model.with_name(name)}: asks for online CMVN, which nnkit lacks.")
    if not path.exists():
        return None
    # The defaults are those of apply-cmvn.
    flags = {"--norm-means": True, "--norm-vars": False}
    for word in read_text(path).split():
        name, _, value = word.lower().replace("_", "-").partition("=")
        if name not in flags or (flag := parse_boolean(value)) is None:
            raise InputError(f"{path}: has {word[:40]!r}, expected --norm-means or --norm-vars.")
        flags[name] = flag
    return CmvnConfig.parse(dict(zip(("means", "variances"), flags.values(), strict=True)), path)


def subsampling_beside(model: Path) -> int | None:
    path = model.with_name(SUBSAMPLING_FILE)
    if not path.exists():
        return None
    if (text := read_text(path).strip()) not in map(str, range(1, MAX_SUBSAMPLING + 1)):
        raise InputError(
            f"{path}: has {text[:40]!r}, expected a number from 1 to {MAX_SUBSAMPLING}."
        )
    return int(text)


def counts_beside(model: Path) -> Float[np.ndarray, " pdfs"] | None:
    """The pdfs' counts that nnet1's decoding script would take, or else those that a run wrote."""
    paths = map(model.with_name, ("prior_counts", "ali_train_pdf.counts", COUNTS_FILE))
    return next((read_counts(path) for path in paths if path.exists()), None)


def files_to_write(network: Network, name: str | Path, is_mdl: bool) -> dict[Path, str]:
    """The text of each file that the model's folder lacks, for the scripts to run it rightly.

    Raises:
        InputError: The folder has one that says something else, which other models may need.
    """
    model, wanted = Path(name), {}
    if (cmvn := cmvn_of(network.metadata)) is not None:
        text = f"--norm-means=true --norm-vars={str(cmvn.variances).lower()}"
        wanted[CMVN_FILE] = text, cmvn.model_copy(update={"per_speaker": True}), cmvn_beside
    if is_mdl and network.subsampling != 1:
        wanted[SUBSAMPLING_FILE] = str(network.subsampling), network.subsampling, subsampling_beside
    missing = {}
    for file, (text, value, read) in wanted.items():
        if name == "-" or is_stream(model):
            logger.warning(f"Kaldi's scripts need a file {file} beside this model, with: {text}")
        elif (found := read(model)) is None:
            missing[model.with_name(file)] = text + "\n"
        elif found != value:
            raise InputError(
                f"{model.with_name(file)}: this model needs it to say '{text}'. Remove it, or "
                "write the model to another folder."
            )
    return missing
